"""How long a large call holds up other routes, beside stock SGLang."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import orjson

from bench import engines, results
from bench.models import VOCAB, write_model
from bench.paired import GPU, in_turns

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
    engines.add_options(parser := results.parser(__doc__, rounds=6), shape="0.6B")
    args = parser.parse_args()
    options = {"skip_tokenizer_init": True, "load_format": "dummy"} | args.engine
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), args.shape)
        with (
            engines.server(model, stock=True, **options) as stock,
            engines.server(model, stock=False, **options) as ours,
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
    case = {"shape": args.shape, "tokens": len(IDS) - 1, "k": TOP_K}
    results.Results("operation", args.data).add(case, times)


if __name__ == "__main__":
    main()
