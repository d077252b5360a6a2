"""Chunked prefill and forced retraction: each request keeps its own values."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import log_softmax
from support.budgeted import check_budgets_by_ids
from support.checkpoints import tiny_gpt2
from support.guided import check_guided_scoring, guided
from support.harness import RETRACT, generation, serve
from support.packed import check_bulk
from support.scored import arrays_of, check_arrays, check_mixed, random_ids, reference

from sglang_ext import score
from sglang_ext.api import wire

V = 50257


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def server(model):
    flags = "--chunked-prefill-size 16 --enable-mixed-chunk --incremental-streaming-output"
    flags += " --enable-custom-logit-processor --served-model-name tiny"
    with serve(model, flags, RETRACT, api_key="key") as server:
        yield server


def test_chunk_boundaries(server, model):
    for length in 15, 16, 17, 18, 33:
        ids = random_ids(length, length, V)
        for cut in (cut for cut in (1, 15, 16) if cut < length):
            server.flush()
            each = [[token, 0] for token in ids[cut:]]
            item = {"context": ids[:cut], "continuation": ids[cut:], "candidate_ids": each}
            [result] = server.post("/v1/logprobs", items=[item], top_k=2)["results"]
            check_arrays(result, reference(model, ids[:cut], ids[cut:]), ids[cut:], 2, each)


def test_many_requests_under_retraction(server, model):
    metas = check_mixed(server, model, count=32, new=32, vocab=V)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def test_mixed_chunks_take_budgets_and_guided_scoring_but_no_pairs(server, model):
    check_budgets_by_ids(server, model)
    check_guided_scoring(server, model, V)
    request = generation(**guided([5], None, 2, 4))
    assert "--enable-mixed-chunk" in server.refusal("/generate", **request)


def test_packs_beside_mixed_chunks(server, model):
    with ThreadPoolExecutor() as pool:
        others = pool.submit(check_mixed, server, model, count=7, new=24, vocab=V)
        check_bulk(server, model, packed=None, vocab=V)
        others.result()


def test_a_retracted_request_does_not_shift_its_neighbour(server, model):
    retractions = 0
    for padding in range(12):
        server.generate([1], new=1 + padding % 3)  # moves the phase of the retraction interval
        replies = server.generate([[10, 11, 12, 13, 14], [20, 21, 22]], new=4, logprob_start_len=0)
        check_arrays(arrays_of(replies[1], "input"), reference(model, [20], [21, 22]), [21, 22])
        retractions += sum(reply["meta_info"]["num_retractions"] for reply in replies)
    assert retractions > 0


@pytest.mark.parametrize("form", [False, True, "base64"])
def test_an_incremental_stream(server, model, form):
    prompt = [10, 11, 12]
    stream = server.generate(
        prompt, new=9, top_logprobs_num=2, custom={"logprob_arrays": form}, stream=True
    )
    chunks = [json.loads(event) for event in stream.split("data: ")[1:-1]]
    parts = [wire.decode_arrays(arrays_of(chunk, "output")) for chunk in chunks]
    assert len(chunks) > 1
    assert [list(part["token_ids"]) for part in parts] == [chunk["output_ids"] for chunk in chunks]
    joined = {name: [row for part in parts for row in part[name]] for name in parts[0]}
    ids = joined["token_ids"]
    assert len(ids) == 9
    check_arrays(joined, reference(model, prompt, ids), ids, 2)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_logprobs_follow_a_custom_processor(server, model, temperature):
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    banned = int(reference(model, [10, 11], [0]).argmax())
    reply = server.generate(
        [10, 11],
        new=4,
        sampling={"temperature": temperature},
        custom={"token_ids": [banned], "logprob_arrays": True},
        custom_logit_processor=DisallowedTokensLogitsProcessor.to_str(),
    )
    rows = reference(model, [10, 11], reply["output_ids"], temperature or 1)
    rows[:, banned] = -np.inf
    check_arrays(arrays_of(reply, "output"), log_softmax(rows, 1), reply["output_ids"])


def test_penalties_and_grammars_leave_the_prompts_arrays_alone(server, model):
    prompt, sampling = [10, 11, 10, 11], {"repetition_penalty": 2, "regex": "(yes|no)!"}
    reply = server.generate(
        prompt, new=2, sampling=sampling, custom={"logprob_arrays": True}, logprob_start_len=0
    )
    check_arrays(arrays_of(reply, "input"), reference(model, prompt[:1], prompt[1:]), prompt[1:])


def test_the_route_wants_the_api_key(server):
    items = [{"continuation": "a"}]
    with pytest.raises(PermissionError):
        score(server.url, items)
    assert score(server.url, items, api_key="key")[0].token_ids.tolist() == [64]
