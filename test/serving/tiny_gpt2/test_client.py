"""`score` and `async_score`, given a URL."""

import asyncio

import jsonschema
import numpy as np
import pytest
from support.proxy import proxy
from support.scored import check_arrays, close, pick, random_ids, reference

from sglang_ext import async_score, score
from sglang_ext.client import batching

V = 50257


def test_the_python_client(server, model):
    items = [
        {"context": np.array([10, 11]), "continuation": [np.int64(12), 13]},
        {"continuation": "Hi"},
    ]
    first, second = score(server.url, iter(items), top_k=3, return_ranks=True)
    check_arrays(vars(first), reference(model, [10, 11], [12, 13]), [12, 13], 3)
    assert (first.logprobs.dtype, first.top_ids.shape, second.entropy) == (np.float32, (2, 3), None)
    close(asyncio.run(async_score(server.url + "/v1/", items))[1].logprobs, second.logprobs)
    with pytest.raises(ValueError, match="top_k"):
        score(server.url, items, top_k=-1)
    with pytest.raises(TimeoutError):
        score(server.url, [{"continuation": random_ids(300, 3, V)}], timeout=0.01)


def test_a_connection_serves_many_calls(server):
    with proxy(server.url) as relay:
        for _ in range(3):
            score(relay.url, [{"continuation": "a"}])
            asyncio.run(async_score(relay.url, [{"continuation": "a"}]))
        assert (len(relay.calls), len(relay.connections)) == (6, 1)


def test_a_list_over_a_limit_is_split(server, monkeypatch):
    items = [{"continuation": [5 + n]} for n in range(9)]
    monkeypatch.setattr(batching, "LARGEST", batching.Limits(4, 4, 100, 100))
    with proxy(server.url) as relay:
        relay.intercept = lambda number, body: 413 if body.count(b"continuation") > 2 else None
        assert [result.token_ids[0] for result in score(relay.url, items)] == list(range(5, 14))
        assert sorted(body.count(b"continuation") for body in relay.calls) == [1, 2, 2, 2, 2, 4, 4]
        with pytest.raises(ValueError, match=r"^items\[7\].continuation: token id 99999"):
            score(relay.url, [*items[:7], {"continuation": [99999]}])


def test_bad_items_are_skipped_on_request(server, model):
    items = [{"continuation": x} for x in ([5, 6], [99999], "", "too large", [7] * 1025, [7])]
    with proxy(server.url) as relay:
        relay.intercept = lambda _, body: 413 if b"too large" in body else None
        found = score(relay.url, items, on_error="skip")
        with pytest.raises(ValueError, match=r"^items\[1\]: the call is too large"):
            score(relay.url, items[::3])
    assert [result.error and result.error["code"] for result in found] == [
        None,
        "unknown_token",
        "empty_continuation",
        "too_large",
        "too_long",
        None,
    ]
    assert np.isnan(found[1].sum_logprob) and found[1].logprobs.shape == (0,)
    check_arrays(vars(found[0]), reference(model, [V - 1], [5, 6]), [5, 6])


def test_stride_and_window(server, model):
    ids = random_ids(21, 1, V)
    items = [{"context": ids[:1], "continuation": ids[1:]}, {"continuation": [99999] * 20}]
    whole, bad = score(server.url, items, stride=4, window=8, top_k=2, on_error="skip")
    rows = [reference(model, ids[:1], ids[1:9])]
    rows += [reference(model, ids[n - 5 : n], ids[n : n + 4]) for n in (9, 13, 17)]
    check_arrays(vars(whole), np.concatenate(rows), ids[1:], 2)
    assert (whole.input_ids, bad.error["code"]) == (None, "unknown_token")
    [whole] = asyncio.run(async_score(server.url, items[:1], stride=9, return_input_ids=True))
    assert whole.input_ids.tolist() == ids
    close(whole.logprobs, pick(reference(model, ids[:1], ids[1:]), ids[1:]))
    for options, words in [
        ({"stride": 4, "window": 8}, r"items\[1\]: continuation: token id 99999"),
        ({"window": 8}, "window needs stride"),
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 1, "window": 1025}, "window must be from 1 to the context window, 1024"),
    ]:
        with pytest.raises(ValueError, match=words):
            score(server.url, items, **options)


def test_the_windows_of_an_item_share_their_weights(server):
    def updated(reply):
        return reply.replace(b'"default"', b'"old"', 1)

    items, options = [{"continuation": random_ids(30, 2, V)}], {"stride": 8, "window": 8}
    with proxy(server.url) as relay:
        relay.intercept = lambda number, _: updated if number == 3 else None
        [result] = score(relay.url, items, **options)
        assert result.weight_version == "default" and relay.calls[3:] == relay.calls[2:3]
        relay.intercept = lambda *_: updated
        [result] = score(relay.url, items, on_error="skip", **options)
        assert result.error["code"] == "mixed_weights"


def test_the_key_comes_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "from the variable")
    for given in None, "given":
        with proxy(server.url) as relay:
            score(relay.url, [{"continuation": "a"}], api_key=given)
            assert relay.keys == {f"Bearer {given or 'from the variable'}"}


def test_openapi_describes_the_route(server):
    document = server.http.get("/openapi.json").json()
    route = document["paths"]["/v1/logprobs"]["post"]
    asked, answered = (
        part["content"]["application/json"]["schema"]
        for part in (route["requestBody"], route["responses"]["200"])
    )
    body = {"items": [{"context": [5], "continuation": "a"}], "top_k": 2, "return_input_ids": True}
    jsonschema.validate(body, asked)
    assert not jsonschema.Draft202012Validator(asked).is_valid({"items": [{"message": "a"}]})
    reply = server.post("/v1/logprobs", **body)
    jsonschema.validate(reply, answered)
    assert (
        reply["results"][0].keys()
        <= answered["properties"]["results"]["items"]["properties"].keys()
    )
