"""The hidden states of documents through the real Engine, beside plain prefill and stock SGLang."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import engines, models, results
from bench.engines import Engine
from bench.paired import in_turns, ratio
from bench.scoring import IDS, prefill, scored

# Stock makes a Python float of each number, so it gets only a few documents.
FEW, LIMIT = 2, 1.15


def states(replies: list[Any]) -> np.ndarray:
    """Of the first documents. Stock has the last token's too, which scores nothing."""
    if isinstance(replies[0], dict):
        return np.array([reply["meta_info"]["hidden_states"][0][:-1] for reply in replies[:FEW]])
    return np.stack([reply.hidden_states for reply in replies[:FEW]])


def measure(found: results.Results, shape: str, stock: Engine, ours: Engine, rounds: int) -> None:
    theirs = partial(prefill, count=FEW, return_hidden_states=True)
    expected = stock.result(theirs, states)
    for count in len(IDS), FEW:
        with_states = partial(scored, count=count, return_hidden_states=True)
        distance = np.linalg.norm(ours.result(with_states, states) - expected)
        assert distance < 0.05 * np.linalg.norm(expected), distance / np.linalg.norm(expected)
        runs = {
            "prefill": ours.timed(partial(prefill, count=count)),
            "score": ours.timed(partial(scored, count=count)),
            "score, with hidden states": ours.timed(with_states),
        }
        for run in runs.values():
            run()
        if count == FEW:
            runs["stock, with hidden states"] = stock.timed(theirs)
        times = in_turns(runs, rounds)
        found.add({"shape": shape, "documents": count}, times, sglang=ours.release())
        if shape == "8B" and count > FEW:
            figure = ratio(times, "score, with hidden states", "prefill")
            found.at_most("hidden states / prefill", figure, LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=6)
    engines.add_options(parser, shape="8B")
    args = parser.parse_args()
    found = results.Results("hidden_states", args.data)
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder), args.shape)
        with (
            Engine(model, True, enable_return_hidden_states=True, **args.engine) as stock,
            Engine(model, False, **args.engine) as ours,
        ):
            measure(found, args.shape, stock, ours, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
