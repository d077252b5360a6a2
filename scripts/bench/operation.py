"""How long a large call holds up other routes, beside stock SGLang."""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson

from bench import results
from bench.models import VOCAB, default_shape, write_model
from bench.paired import GPU, Figure, in_turns
from bench.servers import launched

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--flags", default="", help="further flags for the servers")
    results.add_options(parser, rounds=6)
    args = parser.parse_args()
    found = results.Results("operation", args.data)
    flags = f"--skip-tokenizer-init --load-format dummy --max-total-tokens 8000 {args.flags}"
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), default_shape("0.6B"))
        with (
            launched(model, args.port, flags, SGLANG_EXT_DISABLE="1") as stock,
            launched(model, args.port + 1, flags) as ours,
        ):
            calls = {
                "stock, k=0": partial(lists, stock, 0),
                "stock's lists": partial(lists, stock, TOP_K),
                "our lists": partial(lists, ours, TOP_K),
                "/v1/logprobs": partial(scored, ours),
            }
            expected, *others = (call()[1] for call in calls.values())
            np.testing.assert_allclose(others, [expected] * 3, atol=0.15 if GPU else 1e-3)
            waits = {name: partial(lambda call: call()[0], call) for name, call in calls.items()}
            times = in_turns(waits, args.rounds)
    found.add({"tokens": len(IDS) - 1, "k": TOP_K}, times)
    for name in "/v1/logprobs", "our lists":
        found.at_most(f"longest wait beside {name}, ms", Figure.of(times[name]), 250)
    found.finish()


if __name__ == "__main__":
    main()
