"""An update of the weights in mid-call. SGLang renames the model then, so this file runs last."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import tiny_llama
from support.harness import GPU
from support.scored import check_arrays, random_ids, reference

pytestmark = pytest.mark.each_release


@pytest.mark.skipif(GPU, reason="a GPU is done before the pause")
def test_a_result_names_the_weights_that_scored_it(server, model, tmp_path):
    """Items of several chunks are in flight, some of them half done."""
    versions = {"old": model, "new": tiny_llama(tmp_path, 1, max_position_embeddings=2048)}
    items = [{"context": [5 + n], "continuation": random_ids(900, n)} for n in range(24)]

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
