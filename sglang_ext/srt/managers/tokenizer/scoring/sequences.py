"""All items of a scoring call as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def bounds_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where each of these runs begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of each, joined."""
    bounds = bounds_of(lengths)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)


@dataclass(frozen=True)
class Sequences:
    ids: np.ndarray  # int32
    bounds: np.ndarray
    positions: np.ndarray  # of the scored tokens, each within its item
    scored_bounds: np.ndarray

    @classmethod
    def of(cls, ids: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> "Sequences":
        return cls(
            np.concatenate(ids).astype(np.int32), bounds_of(list(map(len, ids))),
            np.concatenate(positions), bounds_of(list(map(len, positions))),
        )  # fmt: skip

    @classmethod
    def of_pairs(cls, ids: np.ndarray, contexts: np.ndarray, scored: np.ndarray) -> "Sequences":
        """Given the lengths of each context and continuation."""
        bounds = bounds_of(contexts + scored)
        return cls(ids.astype(np.int32), bounds, ranges(contexts, scored), bounds_of(scored))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, item: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids and positions."""
        own, scored = self.bounds[item : item + 2], self.scored_bounds[item : item + 2]
        return self.ids[own[0] : own[1]], self.positions[scored[0] : scored[1]]

    @cached_property
    def starts(self) -> np.ndarray:
        """Each item's first row that scores. The tokens before it may be shared."""
        return self.positions[self.scored_bounds[:-1]] - 1

    @cached_property
    def fed(self) -> np.ndarray:
        """How many of each item's tokens the model reads."""
        return self.positions[self.scored_bounds[1:] - 1]
