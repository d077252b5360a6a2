"""SGLang's own routes keep their formats and values: the same requests, with and without us."""

import json

import pytest
from harness import GPT2, generation, random_ids, serve

from sglang_ext import score

PROMPT = [464, 3139, 286, 4881, 318]
ALL = {"logprob_start_len": 1, "top_logprobs_num": 3, "token_ids_logprob": [1, 2]}
STOCK = {"SGLANG_EXT_DISABLE": "1"}
CALLS = {
    "lists": generation(PROMPT, 3, **ALL, return_text_in_logprobs=True),
    "no new token": generation(PROMPT, 0, **ALL),
    "output only": generation(PROMPT, 55, top_logprobs_num=2),
    "one entry": generation(PROMPT, 1, **ALL | {"logprob_start_len": 4}),
    "no entry": generation(PROMPT, 1, **ALL | {"logprob_start_len": 5}),
    "flat": generation(PROMPT, 3, **ALL, return_flat_raw_top_logprobs=True, return_flat_raw_output_top_logprobs=True),
    "batch": generation([PROMPT, PROMPT[:3]], 2, logprob_start_len=[0, 1], top_logprobs_num=[1, 4]),
    "penalty": generation(PROMPT, 12, {"frequency_penalty": 1.5, "logit_bias": {"262": -3}}, **ALL),
    "regex": generation(PROMPT, 4, {"regex": " (Paris|Rome)!", "ignore_eos": False}, top_logprobs_num=1, token_ids_logprob=[1]),
    # A tiny top-p leaves one token to draw, while logprobs stay those of the whole distribution.
    "filters": generation(PROMPT, 5, {"temperature": 0.7, "top_k": 4, "top_p": 1e-6}, **ALL),
}  # fmt: skip
COMPLETION = {"model": "gpt2", "prompt": "One, two,", "max_tokens": 3, "temperature": 0, "logprobs": 2, "echo": True}
LABELS = {"model": "gpt2", "query": "Is it so?", "items": [" Yes", " No"], "label_token_ids": [13, 11]}


def logprob_fields(reply):
    if isinstance(reply, list):
        return [logprob_fields(part) for part in reply]
    return {key: value for key, value in reply["meta_info"].items() if "logprob" in key}


def answers(server):
    return {name: logprob_fields(server.post("/generate", **call)) for name, call in CALLS.items()} | {
        "completions": server.post("/v1/completions", **COMPLETION)["choices"],
        "labels": server.post("/v1/score", **LABELS)["scores"],
    }


@pytest.fixture(scope="module")
def both():
    with serve(GPT2, env=STOCK) as server:
        stock = answers(server)
        with pytest.raises(RuntimeError, match="without the sglang-ext plugin"):
            score(server.url, [{"continuation": "a"}])
    # Two HTTP workers, which SGLang starts without plugins, and no overlap scheduling.
    with serve(GPT2, "--tokenizer-worker-num 2 --disable-overlap-schedule") as server:
        assert len(score(server.url, [{"continuation": "a"}])) == 1
        return stock, answers(server)


@pytest.mark.parametrize("name", [*CALLS, "completions", "labels"])
def test_the_same_reply(both, name):
    stock, ours = (replies[name] for replies in both)
    assert ours == json.loads(json.dumps(stock), parse_float=lambda x: pytest.approx(float(x), abs=1e-3, rel=1e-6))


def test_deterministic_mode_keeps_sglangs_bits(tiny):
    ids = random_ids(40, 0)
    calls = [
        generation(ids, 5, **ALL),
        generation(ids[:9], 5, {"temperature": 0.7, "sampling_seed": 3}, **ALL),
    ]
    flags = "--skip-tokenizer-init --enable-deterministic-inference --disable-radix-cache"
    env = {"SGLANG_LOGPROB_CHUNK_SIZE": "16"}
    with serve(tiny, flags, env | STOCK) as server:
        stock = [logprob_fields(server.post("/generate", **call)) for call in calls]
    with serve(tiny, flags, env) as server:
        assert [logprob_fields(server.post("/generate", **call)) for call in calls] == stock
        custom = {"logprob_arrays": True, "return_ranks": True}
        arrays = server.generate(ids, new=5, custom=custom, **ALL)["meta_info"]["logprob_arrays"]
    expected = [entry[0] for entry in stock[0]["input_token_logprobs"][1:]]
    assert arrays["prompt"]["logprobs"] == pytest.approx(expected, rel=1e-7)  # float32's digits
    assert arrays["output"]["ranks"] == [1] * 5
