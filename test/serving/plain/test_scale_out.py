"""Two replicas in one server, and SGLang's router in front of that server and another."""

import asyncio
import contextlib
import re

import httpx
import numpy as np
import pytest
import torch
from support.budgeted import check_budgets, check_budgets_by_ids
from support.guided import check_guided, check_guided_scoring, check_mixed_pairs, mixed_pairs
from support.harness import Server, free_port, running, serve
from support.packed import check_bulk
from support.scored import (
    check_arrays,
    check_hidden_states,
    check_mixed,
    close,
    random_ids,
    reference,
)

from sglang_ext import async_score, score
from sglang_ext.cli import main

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


class Routed(Server):
    """Sends our keys in the field that the router keeps."""

    def generate(self, input_ids, custom=None, **request):
        return super().generate(input_ids, session_params={"custom_params": custom}, **request)


@pytest.fixture(scope="module")
def replicas(tiny):
    with serve(tiny, "--dp-size 2 --page-size 4 --reasoning-parser qwen3") as server:
        yield server


@pytest.fixture(scope="module")
def router(replicas, server):
    def is_ready(_):
        with contextlib.suppress(httpx.TransportError):
            workers = httpx.get(f"http://127.0.0.1:{port}/workers").json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == 2

    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --policy round_robin --prometheus-host 127.0.0.1"
    flags += f" --prometheus-port {free_port()} --worker-urls {replicas.url} {server.url}"
    with running("sglang_router.launch_router", flags.split(), is_ready, cold=True):
        yield Routed(f"http://127.0.0.1:{port}")


def test_every_feature_on_two_replicas(replicas, tiny):
    check_mixed(replicas, tiny, count=14, new=4)
    check_mixed_pairs(replicas, tiny, count=12, new=6)
    check_budgets(replicas, tiny)
    check_hidden_states(replicas, tiny)
    for rank in None, 0, 1:
        check_guided_scoring(replicas, tiny, routed_dp_rank=rank)


def test_packs_with_a_root_in_pages_go_to_both_replicas(replicas, tiny):
    check_bulk(replicas, tiny)
    items = [
        {"context": random_ids(203, 0) + random_ids(9, n), "continuation": [5, 6]}
        for n in range(1, 129)
    ]
    before, results = len(replicas.log()), []
    assert replicas.prefilled(lambda: results.extend(score(replicas.url, items))) < 2000
    assert set(re.findall(r"(DP\d)[ \w]*\] Prefill", replicas.log()[before:])) == {"DP0", "DP1"}
    for item, result in zip(items[::9], results[::9], strict=True):
        check_arrays(vars(result), reference(tiny, *item.values()), [5, 6])


def test_choices_share_a_replica_and_questions_do_not(replicas):
    items = [
        {"context": random_ids(500, question), "continuation": [5 + choice, 6]}
        for question in range(2)
        for choice in range(4)
    ]
    before = len(replicas.log())
    assert replicas.prefilled(lambda: score(replicas.url, items)) <= 2 * 1.1 * 508
    assert set(re.findall(r"(DP\d)[ \w]*\] Prefill", replicas.log()[before:])) == {"DP0", "DP1"}


def test_score_through_the_router(router, replicas, server, tiny):
    ids, marks = random_ids(30, 0), [len(each.log()) for each in (replicas, server)]
    for _ in range(4):
        [result] = score(router.url, [{"context": ids[:5], "continuation": ids[5:]}], top_k=3)
        check_arrays(vars(result), reference(tiny, ids[:5], ids[5:]), ids[5:], 3)
    for each, mark in zip((replicas, server), marks, strict=True):
        assert "POST /generate" in each.log()[mark:]
    with pytest.raises(ValueError, match=r"items\[0\].continuation"):
        score(router.url, [{"continuation": []}])


def test_a_large_first_call_through_the_router(router):
    items = [{"continuation": [5] * 100, "candidate_ids": np.full((100, 1000), 5)}] * 4
    # The client remembers the route of an address, and has not met this one.
    scores = asyncio.run(async_score(router.url.replace("127.0.0.1", "localhost"), items))
    close([each.candidate_logprobs[:, -1] for each in scores], [each.logprobs for each in scores])


def test_our_keys_through_the_router(router, tiny):
    check_mixed(router, tiny, count=7, new=4)
    check_budgets_by_ids(router, tiny)
    requests = mixed_pairs(8, 6)
    for request, reply in zip(requests, router.together(requests), strict=True):
        check_guided(tiny, request, reply)


def test_the_openai_routes_through_the_router(router, server, tiny):
    common = {"model": tiny, "max_tokens": 9, "temperature": 0}
    keys = {"guidance_scale": 3, "thinking_token_budget": 3}
    text = common | {"prompt": "Hi <think>", "custom_params": keys}
    routed, direct = (each.post("/v1/completions", **text) for each in (router, server))
    assert routed["choices"] == direct["choices"] and "</think>" in routed["choices"][0]["text"]

    chat = common | {"messages": [{"role": "user", "content": "Hi"}]}
    keys["negative_messages"] = [{"role": "user", "content": "Bye"}]
    routed = router.post("/v1/chat/completions", **chat, session_params={"custom_params": keys})
    direct = server.post("/v1/chat/completions", **chat, **keys)
    assert routed["choices"] == direct["choices"] and routed["usage"]["reasoning_tokens"] == 4


def test_the_doctor_sees_through_the_router(router, capsys):
    main(["doctor", "--url", router.url])
    assert "has the plugin\n" in capsys.readouterr().out
