"""Under deterministic inference, SGLang's own arithmetic runs."""

import pytest
from support.budgeted import check_budgets_by_ids
from support.guided import check_mixed_pairs
from support.harness import STOCK, generation, serve
from support.packed import check_bulk
from support.scored import (
    arrays_of,
    check_arrays,
    check_reply,
    load,
    logprob_fields,
    random_ids,
    reference,
)

ALL = {"logprob_start_len": 1, "top_logprobs_num": 3, "token_ids_logprob": [1, 2]}


def test_deterministic_mode_keeps_sglangs_bits(tiny):
    ids = random_ids(40, 0)
    calls = [
        generation(ids, 5, **ALL),
        generation(ids[:9], 5, {"temperature": 0.7, "sampling_seed": 3}, **ALL),
    ]
    flags = "--skip-tokenizer-init --enable-deterministic-inference --disable-radix-cache"
    flags += " --chunked-prefill-size -1"
    env = {"SGLANG_LOGPROB_CHUNK_SIZE": "16"}
    with serve(tiny, flags, env | STOCK) as server:
        stock = [logprob_fields(server.post("/generate", **call)) for call in calls]
    with serve(tiny, flags, env) as server:
        assert [logprob_fields(server.post("/generate", **call)) for call in calls] == stock
        custom = {"logprob_arrays": True, "return_ranks": True}
        arrays = server.generate(ids, new=5, custom=custom, **ALL)["meta_info"]["logprob_arrays"]
        check_mixed_pairs(server, tiny, count=6, new=4)
        check_budgets_by_ids(server, tiny)
        check_bulk(server, tiny, packed=False)
        embeds = load(tiny).model.embed_tokens.weight[ids].tolist()
        reply = server.generate(None, input_embeds=embeds, new=3, custom=custom)
        output = reply["output_ids"]
        check_arrays(arrays_of(reply, "output"), reference(tiny, ids, output), output, asked=custom)
    expected = [entry[0] for entry in stock[0]["input_token_logprobs"][1:]]
    assert arrays["prompt"]["logprobs"] == pytest.approx(expected, rel=1e-7)  # float32's digits
    assert arrays["output"]["ranks"] == [1] * 5


def test_under_speculation_the_prompt_is_ours_and_the_output_sglangs(tiny):
    flags = "--enable-deterministic-inference --speculative-algorithm NGRAM"
    request = {"input_ids": random_ids(40, 0), "new": 6, "logprob_start_len": 0}
    request |= {"top_logprobs_num": 2, "token_ids_logprob": [7]}
    arrays = {"logprob_arrays": True, "prompt_temperature": 2}
    requests = [request, request | {"custom": arrays}]
    with serve(tiny, f"{flags} --chunked-prefill-size 16") as server:
        replies = server.together(requests)
        ranked = generation(**request, custom=arrays | {"return_ranks": True})
        assert "speculation in a deterministic mode" in server.refusal("/generate", **ranked)
    for each, reply in zip(requests, replies, strict=True):
        check_reply(tiny, each, reply)
