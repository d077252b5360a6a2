"""Large calls of short items, which go to the scheduler as packs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import GPU, TOLERANCE
from support.packed import bulk_items, check_bulk, requests_in
from support.scored import check_arrays, check_reply, close, random_ids, reference

from sglang_ext import score
from sglang_ext.cli import main

pytestmark = pytest.mark.each_release


def in_small_calls(server, items, **options):
    """Each item is a request of its own there."""
    calls = (items[start : start + 32] for start in range(0, len(items), 32))
    return [
        r for call in calls for r in server.post("/v1/logprobs", items=call, **options)["results"]
    ]


def check_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() & {"token_ids", "input_ids", "positions", "weight_version"}:
            assert ours[name] == theirs[name]
        for name in ours.keys() & {"logprobs", "top_logprobs", "candidate_logprobs"}:
            close(ours[name], theirs[name])
        assert ours["sum_logprob"] == pytest.approx(sum(ours["logprobs"]), abs=1e-4)
        assert GPU or ours["is_greedy"] == theirs["is_greedy"]


def test_every_option_and_the_usage(server, model, capsys):
    usage, items = check_bulk(server, model, longest=60)["usage"], bulk_items(0, longest=60)
    assert usage["scored_tokens"] == sum(len(item["continuation"]) for item in items)
    assert usage["prompt_tokens"] - usage["scored_tokens"] == sum(len(x["context"]) for x in items)
    computed = server.prefilled(
        lambda: usage.update(server.post("/v1/logprobs", items=items)["usage"])
    )
    assert usage["cached_tokens"] == usage["prompt_tokens"] - len(items) - computed > 0
    main(["doctor", "--url", server.url, "--api-key", "admin"])
    assert "short items: packed, up to 256 tokens" in capsys.readouterr().out


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(64, 96), st.sampled_from([4, 30, 150, 330]), st.data())
def test_items_equal_their_solo_runs_and_change_no_other(server, seed, count, longest, data):
    items = bulk_items(seed, count, longest)
    found = server.post("/v1/logprobs", items=items, top_k=2)["results"]
    check_same(found, in_small_calls(server, items, top_k=2))
    changed = data.draw(st.integers(0, count - 1))
    items[changed] = {"context": random_ids(7, seed), "continuation": random_ids(longest // 2, 0)}
    again = server.post("/v1/logprobs", items=items, top_k=2)["results"]
    del found[changed], again[changed]
    check_same(again, found)


def test_greedy_continuations_are_marked(server):
    contexts = [random_ids(5, seed) for seed in range(32)]
    outputs = [reply["output_ids"] for reply in server.generate(contexts, new=2)]
    items = [
        {"context": context, "continuation": [output[0], output[1] + wrong]}
        for context, output in zip(contexts, outputs, strict=True)
        for wrong in (0, 1)
    ]
    marks = np.array([result.is_greedy for result in score(server.url, items)])
    assert marks[::2].mean() >= (0.7 if GPU else 1) and marks[1::2].mean() <= (0.2 if GPU else 0)


TEXTS = [
    {"context": context, "continuation": continuation}
    for context in (None, "", "Pa", "Paris is ", "<s>a", 'x = ["', " ", "é\n")
    for continuation in ("ris.", " is", "Paris", "  a", '"]', "\n", "ab ab", "<think>")
]
CHATS = [
    {"messages": [{"role": role, "content": f"a{n}"} for role in ("user", "assistant") * 2]}
    for n in range(64)
]
OWN_CANDIDATES = [
    {"continuation": [7, 8 + n], "candidate_ids": [[n, *[5] * (n % 2)], [9, *[n] * (n % 2)]]}
    for n in range(128)
]
IDS = [{"context": [None, [], "", [0, 1]][n % 4], "continuation": [n, 1]} for n in range(64)]


@pytest.mark.parametrize(
    "items",
    [TEXTS, CHATS, OWN_CANDIDATES, IDS, [*TEXTS, *IDS, {"continuation": [9] * 600}]],
    ids=["texts", "chats", "own candidates", "ids", "mixed"],
)
def test_each_kind_of_item(server, items):
    options = {"return_input_ids": True, "candidate_ids": [3]}
    reply, requests = requests_in(
        server, lambda: server.post("/v1/logprobs", items=items, **options)
    )
    check_same(reply["results"], in_small_calls(server, items, **options))
    assert requests < len(items) / 3


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        *(([5], bad) for bad in ([], [True], [1.5], [-1], [1003], [2**70], [[5]], 5, [5] * 2049)),
        *(("a", bad) for bad in ("", None, "b" * 3000)),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_bad_item_is_named_as_in_a_small_call(server, good, bad):
    items = [{"continuation": good}, {"continuation": bad}]
    message = server.refusal("/v1/logprobs", items=items)
    assert "items[1]" in message
    assert server.refusal("/v1/logprobs", items=items + items[:1] * 64) == message


def test_a_few_shot_prefix_is_computed_once(server, model):
    items = [
        {"context": random_ids(150, n % 2) + random_ids(11, n), "continuation": [5 + choice, 6]}
        for n in range(2, 42)
        for choice in range(4)
    ]
    results = []
    computed = server.prefilled(lambda: results.extend(score(server.url, items)))
    assert computed <= 2 * 150 + 40 * (10 + 4 * 2) + 2
    for item, result in zip(items[::7], results[::7], strict=True):
        check_arrays(vars(result), reference(model, *item.values()), item["continuation"])


def test_a_pack_leaves_nothing_in_the_prefix_cache_and_a_small_call_does(server, model):
    items = [{"context": [7], "continuation": [8, 9]}] * 64
    score(server.url, items)
    request = {"input_ids": [7, 8] * 20, "new": 2}  # as that pack begins
    check_reply(model, request, reply := server.generate(**request))
    assert reply["meta_info"]["cached_tokens"] == 0
    score(server.url, [{"context": [9] * 30, "continuation": [8]}] * 8)
    assert server.generate([9] * 31, new=1)["meta_info"]["cached_tokens"] >= 29


MANY = [{"context": [5], "continuation": random_ids(100, n % 7)} for n in range(600)]


def test_generation_goes_on_beside_a_bulk_call(server, model):
    """It has a few tokens for each batch of packs, by the scheduler's log."""
    request, before = {"input_ids": [5, 6, 7], "new": 40}, len(server.log())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(score, server.url, MANY * (8 if GPU else 1))
        server.await_prefills(before, 3)
        reply, is_scoring = server.generate(**request), not call.done()
        results = call.result()
    check_reply(model, request, reply)
    assert is_scoring
    close(results[-1].logprobs, results[len(MANY) % 7 - 1].logprobs, TOLERANCE)


def test_an_abandoned_call_stops_and_leaves_nothing(server):
    before = len(server.log())
    with server.abandoned(MANY * 20):
        pass
    server.flush()
    assert 0 < server.log()[before:].count("Prefill batch") < len(MANY) * 5
    [load] = server.http.get("/v1/loads").json()["loads"]
    assert load["num_used_tokens"] == 0
