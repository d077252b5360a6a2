"""Two replicas in one server, and SGLang's router in front of that server and another."""

import asyncio
import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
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
from sglang_ext.evaluation.model import SGLangExtLM

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


class Routed(Server):
    """Sends our keys in the field that the router keeps."""

    def generate(self, input_ids, custom=None, **request):
        return super().generate(input_ids, session_params={"custom_params": custom}, **request)


@pytest.fixture(scope="module")
def replicas(tiny):
    with serve(tiny, "--dp-size 2 --page-size 4 --reasoning-parser qwen3") as server:
        yield server


@contextlib.contextmanager
def routing(*servers):
    def is_ready(_):
        with contextlib.suppress(httpx.TransportError):
            workers = httpx.get(f"http://127.0.0.1:{port}/workers").json()["workers"]
            return sum(worker["is_healthy"] for worker in workers) == 2

    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --policy round_robin --prometheus-host 127.0.0.1"
    flags += f" --prometheus-port {free_port()} --worker-urls {' '.join(x.url for x in servers)}"
    with running("sglang_router.launch_router", flags.split(), is_ready, cold=True):
        yield Routed(f"http://127.0.0.1:{port}")


@pytest.fixture(scope="module")
def router(replicas, server):
    with routing(replicas, server) as router:
        yield router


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


def test_metadata_carries_our_keys_through_the_router(router, server, tiny):
    keys = {"thinking_token_budget": 3, "guidance_scale": 2.5, "negative_prompt": "7"}
    common = {"model": tiny, "temperature": 0}
    metadata = {name: str(value) for name, value in keys.items()} | {"team": "evals"}
    chat = common | {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
    routed = router.post("/v1/chat/completions", **chat, metadata=metadata)
    assert routed["choices"] == server.post("/v1/chat/completions", **chat, **keys)["choices"]
    assert routed["usage"]["reasoning_tokens"] == 4

    body = common | {"input": "Hi", "max_output_tokens": 9}
    routed = router.post("/v1/responses", **body, metadata=metadata)
    direct = server.post("/v1/responses", **body, **keys)
    assert routed["thinking_forced"] == 1 and routed["metadata"] == metadata
    assert [x["content"] for x in routed["output"]] == [x["content"] for x in direct["output"]]
    bad = {"thinking_token_budget": "many"}
    assert "thinking_token_budget" in server.refusal("/v1/responses", **body, metadata=bad)


def test_the_commands_through_a_router_that_loses_a_server(server, tiny, tmp_path, capsys):
    rows = tmp_path / "rows.txt"
    rows.write_text("".join(f"Row {n} has {'a word ' * (n % 9)}in it.\n" for n in range(400)))
    asked = [Instance("generate_until", {}, (text, {"max_gen_toks": 5}), 0) for text in "ab"]
    pairs = [Instance("loglikelihood", {}, ("One", text), 0) for text in (" two", " three")]

    def scored(url, name):
        flags = f"--stride 8 --window 24 --concurrency 2 --html {tmp_path / name}.html"
        main(["score", str(rows), "--url", url, "--output", str(tmp_path / name), *flags.split()])
        lines = (tmp_path / name).read_text().splitlines()
        return np.concatenate([json.loads(line)["score"]["logprobs"] for line in lines])

    def the_others(url):
        capsys.readouterr()
        main(["doctor", "--url", url])
        report = capsys.readouterr().out.replace(url, "")
        main(["compare", server.url, url, str(rows), "--json"])
        summary, model = json.loads(capsys.readouterr().out), SGLangExtLM(url=url, guidance_scale=2)
        assert summary["exact"] and summary["kl"]["max"] < 1e-4 and "head: fused" in report
        likelihoods = [round(logprob, 2) for logprob, _ in model.loglikelihood(pairs)]
        return report, summary["tokens"], model.generate_until(asked), likelihoods

    with contextlib.ExitStack() as life, ThreadPoolExecutor() as pool:
        doomed = life.enter_context(serve(tiny, "--reasoning-parser qwen3"))
        with routing(doomed, server) as router:
            before, run = len(doomed.log()), pool.submit(scored, router.url, "routed")
            while "#new-seq" not in doomed.log()[before:] and not run.done():
                time.sleep(0.01)
            life.close()  # with SIGKILL
            assert not run.done()
            close(run.result(), scored(server.url, "direct"))
            assert the_others(router.url) == the_others(server.url)
    pages = ((tmp_path / f"{name}.html").read_text() for name in ("routed", "direct"))
    routed, direct = (re.findall(r'">([^<>]*)</span>', page) for page in pages)
    assert routed == direct and "".join(routed).count("in it.") == 400
