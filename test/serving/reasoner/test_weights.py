"""An update of the weights in mid-call."""

import copy
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import tiny_llama
from support.files import load as load_rows
from support.files import save, snapshot
from support.harness import GPU
from support.proxy import proxy
from support.scored import check_arrays, check_reply, load, random_ids, reference

pytestmark = pytest.mark.each_release


@pytest.mark.skipif(GPU, reason="a GPU is done before the pause")
@pytest.mark.parametrize(("count", "length"), [(24, 900), (200, 60)])
def test_a_result_names_the_weights_that_scored_it(server, model, tmp_path, count, length):
    """Packs are in flight, or items of several chunks, some of them half done."""
    versions = {"old": model, "new": tiny_llama(tmp_path, 1, max_position_embeddings=2048)}
    items = [{"context": [5 + n], "continuation": random_ids(length, n)} for n in range(count)]

    def update(version):
        server.update(versions[version], weight_version=version, flush_cache=False)

    update("old")
    with ThreadPoolExecutor() as pool:
        before = len(server.log())
        call = pool.submit(server.post, "/v1/logprobs", items=items)
        server.await_prefills(before, 6)
        server.post("/pause_generation", mode="in_place")
        update("new")
        server.post("/continue_generation")
        results = call.result()["results"]
    update("old")
    server.flush()
    assert {result["weight_version"] for result in results} == versions.keys()
    for item, result in zip(items, results, strict=True):
        rows = reference(versions[result["weight_version"]], *item.values())
        check_arrays(result, rows, item["continuation"])


def test_an_item_that_overflows_spoils_no_other_in_its_pack(server, model, tmp_path):
    broken = copy.deepcopy(load(model))
    broken.model.embed_tokens.weight.data[9] = torch.inf
    broken.save_pretrained(tmp_path)
    items = [{"context": [5], "continuation": [n, 6]} for n in range(3, 67)]
    server.update(tmp_path)
    results = server.post("/v1/logprobs", items=items)["results"]
    skipped = server.post("/v1/logprobs", items=items, on_error="skip")["results"]
    server.update(model)
    assert [n for n, result in enumerate(skipped) if "error" in result] == [6]
    assert skipped[6]["error"]["code"] == "not_finite"
    assert results.pop(6)["logprobs"][1] is None
    for item, result in zip(items[:6] + items[7:], results, strict=True):
        check_arrays(result, reference(model, *item.values()), item["continuation"])


@pytest.fixture
def saved(server, model, tmp_path):
    """Gives the served folder other weights and loads them, as a trainer's next step does."""
    other = tiny_llama(tmp_path / "other", 1, max_position_embeddings=2048)
    kept = shutil.copy(f"{model}/model.safetensors", tmp_path)

    def update(file=f"{other}/model.safetensors", **fields):
        os.replace(shutil.copy(file, f"{model}/new"), f"{model}/model.safetensors")
        server.update(model, **fields)

    update.other, update.kept = other, kept
    yield update
    update(kept)


@pytest.mark.parametrize("count", [2, 70])
def test_a_score_uses_no_keys_from_other_weights(server, saved, count):
    context = random_ids(80, 0)
    items = [{"context": context, "continuation": [5 + n, 6]} for n in range(count)]
    server.post("/v1/logprobs", items=items)
    saved(flush_cache=False)
    for _ in range(2):
        reply = server.post("/v1/logprobs", items=items)
        check_arrays(reply["results"][0], reference(saved.other, context, [5, 6]), [5, 6])
    assert reply["usage"]["cached_tokens"] >= 64 * count
    request = {"input_ids": [*context, 5], "logprob_start_len": 79}
    check_reply(saved.other, request, server.generate(**request))


@pytest.mark.skipif(GPU, reason="a GPU is done before the client hangs up")
def test_a_client_that_hangs_up_leaves_no_keys_for_the_next_weights(server, saved):
    """The update waits for the call. SGLang then fails to flush, since aborted items still run."""
    context = random_ids(80, 0)
    items = [{"context": context, "continuation": random_ids(900, n)} for n in range(40)]
    other = {"model_path": saved.other}
    with ThreadPoolExecutor() as pool, server.abandoned(items):
        update = pool.submit(server.http.post, "/update_weights_from_disk", json=other)
        time.sleep(0.3)
    assert update.result().is_success or "Weights were updated" in update.result().text
    reply = server.post("/v1/logprobs", items=[{"context": context, "continuation": [5, 6]}])
    check_arrays(reply["results"][0], reference(saved.other, context, [5, 6]), [5, 6])


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_run_does_not_resume_under_other_weights(run, saved, output):
    rows = [{"text": random_ids(30, n)} for n in range(20)]
    save("in.jsonl", rows[:10])
    run(f"in.jsonl --output {output}")
    save("in.jsonl", rows)
    saved()
    before = snapshot()
    assert "now gets another result" in run(f"in.jsonl --output {output} --resume", status=1)
    assert snapshot() == before
    saved(saved.kept)
    assert "20 items" in run(f"in.jsonl --output {output} --resume")


def test_a_run_stops_when_its_server_gets_other_weights(run, server, saved):
    save("in.jsonl", [{"text": random_ids(30, n)} for n in range(40)])
    with proxy(server.url) as relay:
        relay.intercept = lambda number, _: saved() if number == 3 else None
        flags = f"in.jsonl --url {relay.url} --concurrency 1 --output out.jsonl"
        assert "now gets another result" in run(flags, status=1)
    assert len(load_rows("out.jsonl")) == 24
