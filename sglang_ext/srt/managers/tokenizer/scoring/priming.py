"""Shared contexts on a model with Mamba states.

Its prefix cache holds a state only where a request has ended. So each beginning that items share
is first sent as a request of its own, which scores nothing, and the items follow.
"""

from collections.abc import Iterator

import numpy as np

from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.tokenizer.scoring.call import Sequences

# A request costs more than computing fewer tokens again.
_LEAST_GAIN = 16

# Ids to put in the prefix cache, by a key. Each level continues some of those before it.
Prefixes = list[dict[bytes, np.ndarray]]


def batches(
    sequences: Sequences, items: np.ndarray, shared: np.ndarray, limits: PackLimits, most: int
) -> Iterator[tuple[list[int], Prefixes]]:
    """Yield up to `most` items, with their prefixes. `shared` is that of `packs.by_context`.

    Every item and prefix takes a state. A batch leaves room for another, and for other clients.
    """
    forks = (shared // limits.state_step * limits.state_step).tolist()
    earlier, later = _forks(forks), reversed(list(_forks([0, *forks[:0:-1]])))
    batch: list[int] = []
    prefixes: Prefixes = []
    for item, before, after in zip(items.tolist(), earlier, later, strict=True):
        lengths = [0]
        for length in sorted({*before, *after}):
            lengths += [length] * (length - lengths[-1] >= _LEAST_GAIN)
        is_full = weight(batch, prefixes) + len(lengths) > limits.states // 4
        if batch and (is_full or len(batch) == most):
            yield batch, prefixes
            batch, prefixes = [], []
        batch.append(item)
        prefixes += [{} for _ in range(len(lengths) - 1 - len(prefixes))]
        for level, length in zip(prefixes, lengths[1:], strict=False):
            ids = sequences[item][0][:length]
            level[ids.tobytes()] = ids
    yield batch, prefixes


def weight(items: list[int], prefixes: Prefixes) -> int:
    """Return how many states a batch takes."""
    return len(items) + sum(map(len, prefixes))


def _forks(shared: list[int]) -> Iterator[list[int]]:
    """Yield for each item the lengths at which the items before it part from it."""
    lengths: list[int] = []
    for length in shared:
        lengths = [*(each for each in lengths if each < length), length]
        yield lengths
