"""Scoring 32 x 1,024 tokens through the real Engine, beside plain prefill and stock SGLang."""

import argparse
import base64
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import engines, models, results
from bench.engines import Engine, generate
from bench.paired import GPU, in_turns, ratio
from sglang_ext import score

IDS = np.random.default_rng(0).integers(models.THINK, size=(32, 1024) if GPU else (4, 64)).tolist()
FLAT = {"return_flat_raw_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}
TOP_K, CHECKED = 20, 4
# The most time that `score` may take at this k, over plain prefill.
LIMITS = {"0.6B": 1.3, "8B": 1.1}


def prefill(engine: Any, count: int = len(IDS), **asked: bool) -> Any:
    sampling = {"max_new_tokens": 1, "temperature": 0}
    return generate(engine, input_ids=IDS[:count], sampling_params=sampling, **asked)


def native(engine: Any, k: int, **form: bool) -> Any:
    return generate(
        engine, input_ids=IDS, sampling_params={"max_new_tokens": 0, "temperature": 0},
        return_logprob=True, logprob_start_len=0, top_logprobs_num=k, **form,
    )  # fmt: skip


def scored(engine: Any, count: int = len(IDS), **asked: Any) -> Any:
    items = [{"context": ids[:1], "continuation": ids[1:]} for ids in IDS[:count]]
    return score(engine, items, **asked)


def values(replies: list[Any]) -> np.ndarray:
    """The first items' logprobs, and then their top logprobs, whichever form they came in."""

    def table(reply: Any) -> np.ndarray:
        if not isinstance(reply, dict):
            return np.column_stack([reply.logprobs, *filter(np.ndim, [reply.top_logprobs])])
        meta = reply["meta_info"]
        own = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        if flat := meta.get("input_top_logprobs_val_flat_b64"):
            return np.c_[own, np.frombuffer(base64.b64decode(flat), "f4").reshape(len(own), -1)]
        rows = meta.get("input_top_logprobs", [None])[1:] or [[]] * len(own)
        return np.c_[own, [[entry[0] for entry in row] for row in rows]]

    return np.stack([table(reply) for reply in replies[:CHECKED]])


def measure(found: results.Results, shape: str, stock: Engine, ours: Engine, rounds: int) -> None:
    jobs: dict[str, tuple[Engine, engines.Job]] = {
        "stock, flat, k=20": (stock, partial(native, k=TOP_K, **FLAT)),
        "stock, k=0": (stock, partial(native, k=0)),
        "score, k=0": (ours, partial(scored, top_k=0)),
        "score, k=20": (ours, partial(scored, top_k=TOP_K)),
        "our lists, k=20": (ours, partial(native, k=TOP_K)),
    }
    expected, *others = (engine.result(job, values) for engine, job in jobs.values())
    for table in others:  # stock rounds logits to bf16
        np.testing.assert_allclose(table, expected[..., : table.shape[-1]], atol=0.25)
    plain = stock.timed(prefill)
    plain()
    runs = {"prefill": plain, "prefill again": plain}
    times = in_turns(runs | {name: e.timed(job) for name, (e, job) in jobs.items()}, rounds)
    found.add({"shape": shape, "sglang": ours.release()}, times, tokens=int(np.size(IDS)))
    if shape in LIMITS:
        found.at_most("score / prefill", ratio(times, "score, k=20", "prefill"), LIMITS[shape])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=10)
    engines.add_options(parser, shape="0.6B")
    args = parser.parse_args()
    found = results.Results("scoring", args.data)
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder), args.shape)
        with (
            Engine(model, True, **args.engine) as stock,
            Engine(model, False, **args.engine) as ours,
        ):
            measure(found, args.shape, stock, ours, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
