"""An update of the weights in mid-call."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.checkpoints import tiny_llama
from support.harness import GPU
from support.scored import check_arrays, load, random_ids, reference

pytestmark = pytest.mark.each_release


@pytest.mark.skipif(GPU, reason="a GPU is done before the pause")
@pytest.mark.parametrize(("count", "length"), [(24, 900), (200, 60)])
def test_a_result_names_the_weights_that_scored_it(server, model, tmp_path, count, length):
    """Packs are in flight, or items of several chunks, some of them half done."""
    versions = {"old": model, "new": tiny_llama(tmp_path, 1, max_position_embeddings=2048)}
    items = [{"context": [5 + n], "continuation": random_ids(length, n)} for n in range(count)]

    def update(version):
        body = {"model_path": versions[version], "weight_version": version, "flush_cache": False}
        assert server.post("/update_weights_from_disk", **body)["success"]

    update("old")
    with ThreadPoolExecutor() as pool:
        before = len(server.log())
        call = pool.submit(server.post, "/v1/logprobs", items=items)
        while server.log()[before:].count("Prefill batch") < 6:
            time.sleep(0.01)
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
    server.post("/update_weights_from_disk", model_path=str(tmp_path))
    results = server.post("/v1/logprobs", items=items)["results"]
    skipped = server.post("/v1/logprobs", items=items, on_error="skip")["results"]
    server.post("/update_weights_from_disk", model_path=model)
    assert [n for n, result in enumerate(skipped) if "error" in result] == [6]
    assert skipped[6]["error"]["code"] == "not_finite"
    assert results.pop(6)["logprobs"][1] is None
    for item, result in zip(items[:6] + items[7:], results, strict=True):
        check_arrays(result, reference(model, *item.values()), item["continuation"])
