"""What an operator sees: `/metrics`, each reply's `meta_info` as a line of JSON, and dumps."""

import json
import re
import time
from collections import Counter

import pytest
from support.budgeted import budgeted
from support.guided import guided
from support.harness import serve
from support.packed import bulk_items
from support.scored import check_arrays, check_reply, reference

from sglang_ext.api import wire

pytestmark = pytest.mark.each_release
REQUEST = {"input_ids": [5, 6, 7], "new": 2, "logprob_start_len": 0, "top_logprobs_num": 2}


def soon(read):
    """SGLang writes its files after it replies."""
    deadline = time.monotonic() + 30
    while not (found := read()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def check_our_metrics(server):
    def read():
        lines = re.findall(r"^sglang_ext:(\S+) (\S+)$", server.http.get("/metrics").text, re.M)
        return Counter({name: float(value) for name, value in lines})

    before, items = read(), bulk_items(0)
    server.post("/v1/logprobs", items=items)
    server.score([5], [6, 7, 8])
    server.generate(**guided([5], None, 2, 2))
    server.generate(**budgeted([5, 7], 1, 4, thinking_start=[7], thinking_end=[9]))
    assert (after := read()) - before == {
        'scored_tokens_total{path="packed"}': sum(len(item["continuation"]) for item in items),
        'scored_tokens_total{path="fused"}': 3,
        "guided_requests_total": 1,
        "forced_closes_total": 1,
    }
    assert dict(after)["scoring_calls_waiting"] == 0


def test_exported_metrics_and_the_log_hold_arrays_and_lists(tiny, tmp_path, tmp_path_factory):
    dumps = tmp_path_factory.mktemp("dumps")
    flags = f"--export-metrics-to-file --export-metrics-to-file-dir {tmp_path}"
    flags += " --log-requests --log-requests-level 3 --admin-api-key admin --enable-metrics"
    with serve(tiny, f"--skip-tokenizer-init {flags}") as server:
        server.post(
            "/configure_logging", dump_requests_folder=str(dumps), dump_requests_threshold=2
        )
        server.score([5], [6, 7], top_k=2)
        server.generate(**REQUEST, custom={"logprob_arrays": True})
        reply = server.generate(**REQUEST, rid="last")

        def exported():
            text = "".join(path.read_text() for path in sorted(tmp_path.iterdir()))
            return '"id": "last"' in text and text.endswith("\n") and text.splitlines()

        *_, scored, listed = map(json.loads, soon(exported))
        rows = [list(map(tuple, row)) for row in reply["meta_info"]["output_top_logprobs"]]
        assert f"'output_top_logprobs': {rows}" in server.log()
        dump = soon(lambda: b"".join(path.read_bytes() for path in dumps.glob("*.pkl")))
        check_our_metrics(server)
    assert b"GenerateReqInput" in dump and b"sglang_ext" not in dump  # it opens without the plugin
    check_reply(tiny, REQUEST, reply)
    assert listed["input_top_logprobs"] == reply["meta_info"]["input_top_logprobs"]
    arrays = wire.decode_arrays(scored["logprob_arrays"]["prompt"])
    check_arrays(arrays, reference(tiny, [5], [6, 7]), [6, 7], 2)
