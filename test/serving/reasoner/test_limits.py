"""Limits come before work, and a call adapts to its server."""

import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support.checkpoints import THINK, TINY_VOCAB
from support.harness import generation
from support.scored import check_arrays, check_reply, random_ids, reference
from support.templates import assistant

from sglang_ext.api import wire

pytestmark = pytest.mark.each_release
SCORE = "/v1/logprobs"


def listed(part, count, start=b'{"items": [{"continuation": [', end=b"]}]}"):
    return start + part * count + part.rstrip(b",") + end


def budget(**keys):
    return generation([THINK], 2, custom={"thinking_token_budget": 1} | keys)


TOO_LARGE = {
    "text": lambda: (SCORE, {"items": [{"continuation": "a b " * 2**22}]}, "the limit is 1048576"),
    "message": lambda: (
        SCORE, {"items": [{"messages": [{"role": "assistant", "content": "a b " * 2**22}]}]},
        "the limit is 1048576",
    ),
    "negative": lambda: (
        "/generate",
        generation([5], 2, custom={"guidance_scale": 2, "negative_prompt": "a b " * 2**22}),
        "negative_prompt: has some",
    ),
    "ids": lambda: (SCORE, listed(b"999,", 2**25 - 99), "limit of 4194304 tokens"),
    "ids beside no candidates": lambda: (
        SCORE, listed(b"999,", 2**25 - 99, end=b']}], "candidate_ids": null}'), "4194304 tokens"
    ),
    "tokenize_only": lambda: (
        SCORE, {"items": [{"continuation": [5] * 2**21}] * 3, "tokenize_only": True}, "4194304 tok"
    ),
    "a list of candidates for each of millions": lambda: (
        SCORE, listed(b"[5],", 4 * 10**6, b'{"items": [{"continuation": [5], "candidate_ids": ['),
        "numbers in JSON",
    ),
    "binary ids": lambda: (
        SCORE, {"items": [{"continuation": wire.encode(np.zeros(2**26, "u1"))}]}, "the limit is"
    ),
    "a book": lambda: (
        SCORE, {"items": [{"continuation": "a b " * 2**23}], "tokenize_only": True}, "33554432"
    ),
    "a book as a message": lambda: (
        SCORE, {"items": [{"messages": [assistant("a b " * 2**22)]}], "tokenize_only": True},
        "the limit is 2097152",
    ),
    "negatives": lambda: (
        SCORE,
        {"items": [{"continuation": [5], "negative_context": [5] * 2000}] * 2200,
         "guidance_scale": 2},
        "limit of 4194304 tokens",
    ),
    "salt": lambda: (SCORE, {"items": [{"continuation": [5]}], "cache_salt": "a" * 2**20}, "4096"),
    "lists": lambda: (SCORE, listed(b"[],", 2**25), "limit of 4194304 tokens"),
    "items": lambda: (SCORE, listed(b"{},", 2**20, b'{"items": [', b"]}"), "16384"),
    "values": lambda: (
        SCORE, {"items": [{"continuation": [5] * 2000}] * 40, "top_k": 1000}, "67108864 values"
    ),
    "markers": lambda: (
        "/generate", budget(thinking_end=[5] * 40000 + [6], thinking_close=[5] * 80000),
        "thinking_end: has 40001",
    ),
    "marker text": lambda: ("/generate", budget(thinking_close="a b " * 2**22), "thinking_close"),
    "exits": lambda: ("/generate", budget(thinking_exits=["a"] * 10**6), "thinking_exits"),
    "candidates": lambda: (
        "/generate", generation([5], 2, token_ids_logprob=[5] * 300000), "the limit is 1003"
    ),
}  # fmt: skip


@pytest.fixture
def capped(server):
    """The HTTP process may map 1 GiB more than it does when idle."""
    server.score("a", " b")
    port = int(server.url.rpartition(":")[2])
    [pid] = {c.pid for c in psutil.net_connections() if c.laddr.port == port and not c.raddr}
    limit = psutil.Process(pid).memory_info().vms + 2**30
    before = resource.prlimit(pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    yield server
    resource.prlimit(pid, resource.RLIMIT_AS, before)


def test_each_body_over_a_limit_is_refused_in_little_memory(capped):
    def refused():
        for name, make in TOO_LARGE.items():
            route, body, words = make()
            content = body if isinstance(body, bytes) else json.dumps(body)
            headers = {"Content-Type": "application/json"}
            response = capped.http.post(route, content=content, headers=headers)
            assert response.status_code == 400 and words in response.text, name

    with ThreadPoolExecutor() as pool:
        senders, answers = [pool.submit(refused) for _ in range(2)], 0
        while not all(sender.done() for sender in senders):
            answers += len(capped.generate([5], new=1)["output_ids"])
        for sender in senders:
            sender.result()
    assert answers > 1 and capped.score("a", " b")["token_ids"]


@pytest.mark.parametrize("form", ["application/json", wire.MSGPACK])
def test_a_client_that_stops_reading_holds_up_no_other(server, form):
    """Its body comes in chunks, so the server must reckon with the largest."""
    body = json.dumps({"items": [{"continuation": [5] * 2000}], "top_k": 1000}).encode()
    headers = {"Content-Type": "application/json", "Accept": form}
    with server.http.stream("POST", SCORE, content=iter([body]), headers=headers) as stalled:
        assert (stalled.status_code, stalled.headers["Content-Type"]) == (200, form)
        other = server.http.post(SCORE, json={"items": [{"continuation": [5]}]}, timeout=30)
        assert other.status_code == 200


def test_a_client_that_stops_sending_holds_up_no_other(server):
    head = f"POST {SCORE} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.url.rpartition(":")[2])) as stalled:
        stalled.sendall(f"{head}Content-Length: {2**27}\r\n\r\n{{".encode())
        large = json.dumps({"items": [{"continuation": [5]}]}) + " " * 2**23
        headers = {"Content-Type": "application/json"}
        assert server.http.post(SCORE, content=large, headers=headers, timeout=30).is_success


def test_a_book_is_tokenized_in_little_memory(capped, tokenizer):
    """Its 17 MB make nearly as many tokens, four times what a real tokenizer would."""
    line = "Paris is a b 12, or: " * 5 + "\n"
    book = {
        "items": [{"continuation": line * 160_000}],
        "tokenize_only": True,
        "encoding": "base64",
    }
    with ThreadPoolExecutor() as pool:
        reply, answers = pool.submit(capped.post, SCORE, **book), 0
        while not reply.done():
            answers += len(capped.score("a", " b")["token_ids"]) > 0
            time.sleep(0.5)
    ids = wire.decode(reply.result()["results"][0]["input_ids"])
    first, second = (len(tokenizer.encode(line * count)) for count in (1, 2))
    assert ids[:second].tolist() == tokenizer.encode(line * 2) and answers > 3
    assert (ids[first:].reshape(159_999, -1) == ids[first:second]).all()


def test_more_items_than_the_queue_holds(server, model):
    items = [{"context": [5], "continuation": random_ids(40, seed)} for seed in range(100)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda part: server.post(SCORE, items=part), [items[:33], items]))
    assert [len(reply["results"]) for reply in replies] == [33, 100]
    last = items[-1]["continuation"]
    check_arrays(replies[1]["results"][-1], reference(model, [5], last), last)


def test_wide_and_narrow_requests_in_one_batch(server, model):
    shapes = [(0, 0), (3, 2), (200, 0), (250, 0), (2, 900), (TINY_VOCAB, 1)]
    requests = [
        {"input_ids": [5, 6 + n], "new": 12, "top_logprobs_num": k}
        | ({"token_ids_logprob": random_ids(m, n)} if m else {})
        for n, (k, m) in enumerate(shapes)
    ]
    requests.append({"input_ids": [5], "new": 12, "return_logprob": False})
    server.post("/pause_generation", mode="in_place")
    replies = server.together(requests, lambda: server.resume(0.5))
    for request, reply in zip(requests, replies, strict=True):
        check_reply(model, request, reply)
