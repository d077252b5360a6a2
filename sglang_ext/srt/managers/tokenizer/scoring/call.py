"""A scoring call, as its four steps share it: all items' tokens in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api.errors import ItemError
from sglang_ext.api.scoring import ScoreRequest
from sglang_ext.srt.managers.tokenizer.encoder import Images


def bounds_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where runs of these lengths begin, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + length)` for each start and length, joined."""
    bounds = bounds_of(lengths)
    found = np.arange(bounds[-1])
    found += np.repeat(starts - bounds[:-1], lengths)
    return found


@dataclass(frozen=True)
class Sequences:
    ids: np.ndarray  # int32
    bounds: np.ndarray
    positions: np.ndarray  # of the scored tokens, each within its item
    scored_bounds: np.ndarray

    @classmethod
    def of(cls, ids: np.ndarray, runs: np.ndarray, bounds: np.ndarray) -> "Sequences":
        """`runs` and `bounds` cut `ids` into runs and items. Every second run is scored."""
        positions = ranges(runs[1::2], np.diff(runs)[1::2])
        scored_bounds = positions.searchsorted(bounds)
        positions -= bounds[:-1].repeat(np.diff(scored_bounds))
        return cls(ids.astype(np.int32), bounds, positions, scored_bounds)

    def __getitem__(self, item: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an item's ids, and the positions that are scored."""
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

    @cached_property
    def scored(self) -> np.ndarray:
        """How many of each item's tokens are scored."""
        return np.diff(self.scored_bounds)

    def after(self, contexts: dict[int, np.ndarray]) -> "Sequences":
        """Return the items after other contexts, or by default after their own's last token."""
        firsts, sizes = self.bounds[:-1] + self.starts, np.ones(len(self.starts), np.int64)
        begins, given = firsts.copy(), list(contexts)
        sizes[given] = [len(context) for context in contexts.values()]
        begins[given] = len(self.ids) + bounds_of(sizes[given])[:-1]
        tails = self.bounds[1:] - firsts - 1
        places = ranges(np.c_[begins, firsts + 1].ravel(), np.c_[sizes, tails].ravel())
        ids = np.concatenate([self.ids, *contexts.values()], dtype=np.int32)[places]
        positions = self.positions + (sizes - self.starts - 1).repeat(self.scored)
        return Sequences(ids, bounds_of(sizes + tails), positions, self.scored_bounds)


class Guidance(NamedTuple):
    negatives: Sequences  # each item after its negative context
    scale: float


@dataclass
class Call:
    options: ScoreRequest
    results: list[dict[str, Any] | None]  # None until an item is scored, or has failed
    sequences: Sequences = field(init=False)
    # What only some items have, by their index.
    candidates: dict[int, np.ndarray] = field(default_factory=dict)
    negatives: dict[int, np.ndarray] = field(default_factory=dict)
    images: dict[int, Images] = field(default_factory=dict)
    expanded: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # by images
    failed: set[int] = field(default_factory=set)
    reply_bytes: int = 0  # an estimate
    cached_tokens: int = 0
    weights: set[str] = field(default_factory=set)  # the labels of those that gave results

    @cached_property
    def guidance(self) -> Guidance | None:
        scale = self.options.guidance_scale
        given = {index: ids for index, ids in self.negatives.items() if index not in self.failed}
        return None if scale == 1 else Guidance(self.sequences.after(given), scale)

    def fail(self, index: int, error: ItemError) -> None:
        """End the call with an item's error, or under `on_error="skip"`, that item alone."""
        if self.options.on_error == "raise":
            raise error.at(index) from error
        if index not in self.failed:
            self.failed.add(index)
            self.results[index] = {"error": error.as_result()}
