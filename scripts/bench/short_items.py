"""Short items and multiple choice through the real Engine, beside the same tokens as documents."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bench import engines, models, results
from bench.engines import Engine, generate
from bench.paired import GPU, in_turns, ratio
from bench.scoring import FLAT, values
from sglang_ext import score

DOCUMENT, FEW = (1024, 1024) if GPU else (128, 64)
# The items, the tokens that the model reads of each context, and those of each of its choices.
WORKLOADS = {
    f"{FEW:,} items of 32": (FEW, 0, [32]),
    f"{8 * FEW:,} items of 32": (8 * FEW, 0, [32]),
    f"{8 * FEW:,} items of 8": (8 * FEW, 0, [8]),
    f"{FEW // 2} questions of 500": (FEW // 2, 496, [4] * 4),
    f"{FEW // 2} questions of 48": (FEW // 2, 48, [4] * 4),
}
# Stock takes up to ten times as long, so it runs only these.
WITH_STOCK = f"{FEW:,} items of 32", f"{FEW // 2} questions of 48"
LIMIT, LIMIT_AT_8 = 1.3, 2.0

Shape = tuple[int, int, list[int]]
_made: dict[str, Any] = {}  # in an Engine's process


def prepare(_: Any, shape: Shape, seed: int) -> None:
    """No run repeats another's ids, so the prefix cache gains only within a run."""
    (count, shared, choices), random = shape, np.random.default_rng(seed)
    _made["items"] = [
        {"context": context, "continuation": random.integers(models.THINK, size=n).tolist()}
        for context in random.integers(models.THINK, size=(count, shared + 1)).tolist()
        for n in choices
    ]


def scored(engine: Any, k: int) -> Any:
    return score(engine, _made["items"], top_k=k)


def native(engine: Any, k: int) -> Any:
    items = _made["items"]
    return generate(
        engine, input_ids=[item["context"] + item["continuation"] for item in items],
        sampling_params={"max_new_tokens": 0, "temperature": 0}, return_logprob=True,
        logprob_start_len=len(items[0]["context"]) - 1, top_logprobs_num=k, **FLAT if k else {},
    )  # fmt: skip


def sample(replies: list[Any]) -> np.ndarray:
    return values(replies[len(replies) // 3 :: len(replies) // 7])


def scheduler_mib(_: Any) -> float:
    """The most that the scheduler has held on the host so far."""
    [child] = (p for p in psutil.Process().children() if "schedul" in " ".join(p.cmdline()))
    status = Path(f"/proc/{child.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


class Runs:
    def __init__(self) -> None:
        self.seed = 0

    def of(self, engine: Engine, shape: Shape, job: engines.Job) -> Any:
        def run() -> float:
            self.seed += 1
            engine.result(partial(prepare, shape=shape, seed=self.seed), bool)
            return engine.timed(job)()

        run()
        return run


def as_documents(shape: Shape) -> Shape:
    count, shared, choices = shape
    return count * (shared + sum(choices)) // DOCUMENT, 0, [DOCUMENT]


def agree(stock: Engine, ours: Engine, shape: Shape) -> None:
    tables = []
    for engine, job in (stock, native), (ours, scored):
        engine.result(partial(prepare, shape=shape, seed=0), bool)
        tables.append(engine.result(partial(job, k=20), sample))
    np.testing.assert_allclose(tables[1], tables[0], atol=0.25)  # stock rounds logits to bf16


def measure(
    found: results.Results, case: results.Case, stock: Engine, ours: Engine, rounds: int
) -> None:
    runs, name, k = Runs(), case["work"], case["k"]
    shape = WORKLOADS[name]
    variants = {
        "documents": runs.of(ours, as_documents(shape), partial(scored, k=k)),
        "ours": runs.of(ours, shape, partial(scored, k=k)),
    }
    if name in WITH_STOCK:
        agree(stock, ours, shape)
        variants["stock"] = runs.of(stock, shape, partial(native, k=k))
    found.add(case, times := in_turns(variants, rounds))
    limit = LIMIT_AT_8 if shape[2] == [8] else LIMIT
    found.at_most(str(case), ratio(times, "ours", "documents"), limit)


def check_growth(found: results.Results, ours: Engine) -> None:
    runs, job = Runs(), partial(scored, k=20)
    once = runs.of(ours, (3 * FEW // 2, 0, [32]), job)
    before = ours.result(scheduler_mib, float)
    times = in_turns({"once": once, "tenfold": runs.of(ours, (15 * FEW, 0, [32]), job)}, rounds=6)
    added = ours.result(scheduler_mib, float) - before
    found.add({"work": "ten times the items"}, times, scheduler_mib_added=round(added))
    found.at_most("time at ten times the items", ratio(times, "tenfold", "once"), 11)
    found.at_most("MiB that they add to the scheduler", added, 0.01 * before)


def cases(shape: str, cache: bool) -> list[results.Case]:
    return [
        {"shape": shape, "work": name, "cache": cache, "k": k}
        for name in WORKLOADS
        for k in (0, 20)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=6)
    engines.add_options(parser, shape="0.6B")
    args = parser.parse_args()
    found = results.Results("short_items", args.data)
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder), args.shape)
        for cache in False, True:
            options = args.engine | {"disable_radix_cache": not cache}
            with Engine(model, True, **options) as stock, Engine(model, False, **options) as ours:
                if cache:
                    check_growth(found, ours)
                for case in cases(args.shape, cache):
                    measure(found, case, stock, ours, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
