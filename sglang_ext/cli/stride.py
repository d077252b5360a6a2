"""`--stride`: an item that is longer than the window, as several that fit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.scoring import Item
from sglang_ext.client import Score


def spans(context: int, total: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(first, start, stop): tokens start to stop are scored, and see the tokens from first on.

    The first span scores all that fits, and each later one `stride` tokens at a full window's end.
    """
    start = context
    while start < total:
        stop = min(total, window + 1 if start <= window else start + stride)
        yield max(0, stop - window - 1), start, stop
        start = stop


def runs(positions: np.ndarray) -> list[range]:
    """The scored positions, turn by turn."""
    parts = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [range(part[0], part[-1] + 1) for part in parts]


def cut(
    item: dict[str, Any], sequence: dict[str, np.ndarray], window: int, stride: int
) -> list[dict[str, Any]]:
    """The item's windows, given its `input_ids` and `positions`. One that fits stays as it is."""
    ids, positions = sequence["input_ids"], sequence["positions"]
    if len(ids) <= window + 1:
        return [item]
    if "negative_context" in item:
        raise ValueError("--stride cannot cut an item with a negative_context")
    candidates = Item.model_validate(item).candidate_ids
    if candidates is not None and len(candidates) != len(positions):
        raise ValueError(
            f"candidate_ids: has {len(candidates)} lists, for a continuation of {len(positions)} "
            "tokens"
        )
    windows, done = [], 0
    for run in runs(positions):
        for first, start, stop in spans(run.start, run.stop, window, stride):
            windows.append({"context": ids[first:start], "continuation": ids[start:stop]})
            if candidates is not None:
                windows[-1]["candidate_ids"] = candidates[done : done + stop - start]
            done += stop - start
    return windows


def join(parts: Sequence[Score], sequence: dict[str, np.ndarray]) -> Score:
    arrays: dict[str, Any] = {
        name: sequence[name]
        if name in sequence
        else np.concatenate([getattr(part, name) for part in parts])
        for name, value in vars(parts[0]).items()
        if isinstance(value, np.ndarray)
    }
    return dataclasses.replace(
        parts[-1],
        sum_logprob=max(sum(part.sum_logprob for part in parts), wire.LOWEST),
        is_greedy=all(part.is_greedy for part in parts),
        **arrays,
    )
