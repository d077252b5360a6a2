"""`score` and `async_score`, given a URL."""

import asyncio

import jsonschema
import numpy as np
import pytest
from support.proxy import proxy
from support.scored import check_arrays, close, random_ids, reference

from sglang_ext import async_score, score
from sglang_ext.api import calls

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
    monkeypatch.setattr(calls, "LARGEST", calls.Limits(4, 4, 100, 100))
    with proxy(server.url) as relay:
        relay.intercept = lambda number, body: 413 if body.count(b"continuation") > 2 else None
        assert [result.token_ids[0] for result in score(relay.url, items)] == list(range(5, 14))
        assert sorted(body.count(b"continuation") for body in relay.calls) == [1, 2, 2, 2, 2, 4, 4]
        with pytest.raises(ValueError, match=r"^items\[7\].continuation: token id 99999"):
            score(relay.url, [*items[:7], {"continuation": [99999]}])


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
