"""How long a large call holds up other routes, beside stock, and the command's peak memory."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson
import psutil
from benchmark import GPU, Targets, header, row
from engines import VOCAB, random_qwen3
from servers import launched

IDS, TOP_K = np.random.default_rng(0).integers(VOCAB, size=3001).tolist(), 1024


def longest_wait(url: str, route: str, body: dict[str, Any]) -> tuple[float, Any]:
    """The most milliseconds that another route takes during a call, and the call's reply."""
    waits = []
    with httpx.Client(base_url=url, timeout=None) as client, ThreadPoolExecutor() as pool:
        call = pool.submit(client.post, route, json=body)
        while not call.done():
            start = time.perf_counter()
            client.get("/model_info").raise_for_status()
            waits.append((time.perf_counter() - start) * 1e3)
            time.sleep(0.01)
    return max(waits), orjson.loads(call.result().raise_for_status().content)


def lists(url: str, top_k: int) -> tuple[float, list[float]]:
    body = {"input_ids": IDS, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    body |= {"logprob_start_len": 0, "top_logprobs_num": top_k}
    wait, reply = longest_wait(url, "/generate", body)
    return wait, [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def scored(url: str) -> tuple[float, list[float]]:
    body = {"items": [{"context": IDS[:1], "continuation": IDS[1:]}], "top_k": TOP_K}
    wait, reply = longest_wait(url, "/v1/logprobs", body)
    return wait, reply["results"][0]["logprobs"]


def peak_mib(url: str, count: int, suffix: str) -> float:
    """Of `sglang-ext score` on `count` items, each with a field of 4 KB that it carries along."""
    with tempfile.TemporaryDirectory() as folder:
        source, line = Path(folder, "in.jsonl"), {"continuation": IDS[:2], "note": "x" * 4096}
        source.write_text((json.dumps(line) + "\n") * count)
        command = [sys.executable, "-c", "from sglang_ext.cli import main; main()", "score"]
        command += [str(source), "--url", url, "--top-k", "20", "--output", f"{folder}/out{suffix}"]
        peak = 0
        with psutil.Popen(
            command, stderr=subprocess.PIPE, text=True, stdin=subprocess.DEVNULL
        ) as run:
            with ThreadPoolExecutor() as pool, suppress(psutil.NoSuchProcess):
                messages = pool.submit(run.stderr.read)
                while not messages.done():
                    peak = max(peak, run.memory_info().rss)
                    time.sleep(0.01)
            if f"{count} items," not in messages.result():
                raise SystemExit(messages.result())
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--flags", default="", help="further flags for the servers")
    args, targets = parser.parse_args(), Targets()
    flags = f"--skip-tokenizer-init {args.flags}"
    with random_qwen3() as (model, _):
        with launched(model, args.port, flags, SGLANG_EXT_DISABLE="1") as url:
            found = {"stock, k = 0": lists(url, 0), "stock's lists": lists(url, TOP_K)}
        with launched(model, args.port, flags) as url:
            found |= {"our lists": lists(url, TOP_K), "`/v1/logprobs`": scored(url)}
            peaks = {
                s: [peak_mib(url, n, s) for n in (1500, 15000)] for s in (".jsonl", ".parquet")
            }

    header("Call", "Longest wait of another route, ms")
    for name, (wait, logprobs) in found.items():
        row(name, wait)
        np.testing.assert_allclose(logprobs, found["stock, k = 0"][1], atol=0.15 if GPU else 1e-3)
    for name in "`/v1/logprobs`", "our lists":
        targets.at_most(f"longest wait beside {name}, ms", found[name][0], 250)
    header("Output", "1,500 items, MiB", "15,000 items, MiB")
    for suffix, (small, large) in peaks.items():
        row(suffix, small, large)
        targets.at_most(f"{suffix}: memory at ten times the items", large / small, 1.2)
    targets.finish()


if __name__ == "__main__":
    main()
