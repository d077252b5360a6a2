"""Large calls: shared contexts, limits and the event loop."""

import numpy as np
import pytest
from support.harness import generation
from support.scored import check_arrays, check_reply, random_ids, reference

from sglang_ext import score
from sglang_ext.api import limits, wire

V = 50257


def test_choices_compute_their_context_once(server, model):
    contexts = [random_ids(500, seed, V) for seed in (0, 1)]
    items = [
        {"context": context, "continuation": random_ids(3 + choice, choice, V)}
        for choice in range(4)
        for context in contexts
    ]
    scores = []
    computed = server.prefilled(lambda: scores.extend(score(server.url, items)))
    assert 2 * 500 <= computed <= 2 * 1.1 * (500 + 3 + 4 + 5 + 6)
    for item, result in zip(items[-2:], scores[-2:], strict=True):
        check_arrays(vars(result), reference(model, *item.values()), item["continuation"])


@pytest.mark.parametrize(
    ("count", "length", "top_k", "words"),
    [
        (limits.MAX_ITEMS + 1, 1, 0, "at most 16384 items"),
        (4200, 1000, 0, "limit of 4194304 tokens"),
        (70, 1000, 1024, "limit of 67108864 values"),
    ],
)
def test_a_call_beyond_a_limit_computes_nothing(server, count, length, top_k, words):
    def call():
        items = [{"continuation": wire.encode(np.full(length, 5, np.uint8))}] * count
        assert words in server.refusal("/v1/logprobs", items=items, top_k=top_k)

    assert server.prefilled(call) == 0


def test_a_body_beyond_the_limit_gets_413(server):
    response = server.http.post(
        "/v1/logprobs",
        content=b" " * (limits.MAX_BODY_BYTES + 1),
        headers={"Content-Type": "application/json"},
    )
    assert response.status_code == 413 and str(limits.MAX_BODY_BYTES) in response.text


def test_other_routes_answer_while_a_large_reply_is_written(server):
    """The reply is not read, so its writing is under way for as long as the other route takes."""
    items = [{"continuation": random_ids(500, 0, V)}] * 2
    with server.http.stream("POST", "/v1/logprobs", json={"items": items, "top_k": 1024}) as reply:
        assert reply.headers["transfer-encoding"] == "chunked"
        assert server.http.get("/model_info").is_success
        reply.read()
    assert [np.shape(result["top_ids"]) for result in reply.json()["results"]] == [(500, 1024)] * 2


@pytest.mark.parametrize("custom", [None, {"logprob_arrays": True}])
def test_a_large_generate_is_written_in_pieces(server, model, custom):
    """Its output is long enough to reach the tokenizer manager in several parts."""
    request = {"input_ids": random_ids(150, 0, V), "new": 55, "custom": custom}
    request |= {"logprob_start_len": 0, "top_logprobs_num": 1024, "token_ids_logprob": [7, 3]}
    with server.http.stream("POST", "/generate", json=generation(**request)) as reply:
        assert reply.headers["transfer-encoding"] == "chunked"
        assert server.http.get("/model_info").is_success
        reply.read()
    check_reply(model, request, reply.json())


def test_a_small_reply_states_its_length(server):
    reply = server.http.post("/generate", json=generation([5, 6], 2, top_logprobs_num=2))
    assert int(reply.headers["content-length"]) == len(reply.content)
