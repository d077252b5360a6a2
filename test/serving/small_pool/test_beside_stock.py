"""SGLang's own routes keep their formats and values: the same requests, with and without us."""

import json

import pytest
from support.harness import generation
from support.scored import logprob_fields

from sglang_ext import score

PROMPT = [464, 313, 286, 488, 318]
ALL = {"logprob_start_len": 1, "top_logprobs_num": 3, "token_ids_logprob": [1, 2]}
CALLS = {
    "lists": generation(PROMPT, 3, **ALL, return_text_in_logprobs=True),
    "no new token": generation(PROMPT, 0, **ALL),
    "output only": generation(PROMPT, 55, top_logprobs_num=2),
    "one entry": generation(PROMPT, 1, **ALL | {"logprob_start_len": 4}),
    "no entry": generation(PROMPT, 1, **ALL | {"logprob_start_len": 5}),
    "flat": generation(
        PROMPT,
        3,
        **ALL,
        return_flat_raw_top_logprobs=True,
        return_flat_raw_output_top_logprobs=True,
    ),
    "batch": generation([PROMPT, PROMPT[:3]], 2, logprob_start_len=[0, 1], top_logprobs_num=[1, 4]),
    "penalty": generation(PROMPT, 12, {"frequency_penalty": 1.5, "logit_bias": {"262": -3}}, **ALL),
    "regex": generation(
        PROMPT,
        4,
        {"regex": " (Paris|Rome)!", "ignore_eos": False},
        top_logprobs_num=1,
        token_ids_logprob=[1],
    ),
    # A tiny top-p leaves one token to draw, while logprobs stay those of the whole distribution.
    "filters": generation(PROMPT, 5, {"temperature": 0.7, "top_k": 4, "top_p": 1e-6}, **ALL),
}
COMPLETION = {
    "model": "tiny",
    "prompt": "One, two,",
    "max_tokens": 3,
    "temperature": 0,
    "logprobs": 2,
    "echo": True,
}
LABELS = {
    "model": "tiny",
    "query": "Is it so?",
    "items": [" Yes", " No"],
    "label_token_ids": [13, 11],
}


def answers(server):
    [choice] = server.post("/v1/completions", **COMPLETION)["choices"]
    del choice["logprobs"]["text_offset"]  # stock leaves each at -1
    return {
        name: logprob_fields(server.post("/generate", **call)) for name, call in CALLS.items()
    } | {
        "completions": choice,
        "labels": server.post("/v1/score", **LABELS)["scores"],
    }


@pytest.fixture(scope="module")
def both(stock, server):
    return answers(stock), answers(server)


@pytest.mark.parametrize("name", [*CALLS, "completions", "labels"])
def test_the_same_reply(both, name):
    stock, ours = (replies[name] for replies in both)
    assert ours == json.loads(
        json.dumps(stock), parse_float=lambda x: pytest.approx(float(x), abs=1e-3, rel=1e-6)
    )


def test_the_client_names_a_server_without_the_plugin(stock):
    with pytest.raises(RuntimeError, match="without the sglang-ext plugin"):
        score(stock.url, [{"continuation": "a"}])
