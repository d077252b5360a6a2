"""How many rows the next pass should have, before the result of the last one is known.

The device shares out whatever rows it gets. With too few, a finished block is stored in a pass of
its own, and with too many, some are idle. Neither changes a token.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.progress import shared_rows, wanted_rows

_MEMORY = 0.9  # of the share of early endings, from one pass to the next
_NEGLIGIBLE = 0.05  # rows


class Forecast:
    def __init__(self, slots: int, most: int, graphs: Sequence[int]) -> None:
        """`graphs` are the counts of rows that have a CUDA graph, in rising order."""
        self.most, self.graphs = most, graphs
        self.allowed = np.zeros(slots, np.int32)  # steps for a block
        self.early = self.chances = 0.0

    def rows(self, known: np.ndarray, flying: np.ndarray, flying_rows: int) -> int:
        """`known` is the progress before the pass that is under way for the slots `flying`."""
        wanted = wanted_rows(known)
        given = shared_rows(wanted * flying, flying_rows)
        denoises = (given == wanted) & (wanted > 0)
        ends, is_last = self._must_end(known), known[:, column.BLOCK] + 1 == known[:, column.END]
        chance = np.where(ends, 1, self.early / max(self.chances, 1))
        wanted = np.where(denoises, np.where(is_last, ~ends, 1 + chance), wanted - given)
        count = min(math.ceil(wanted.sum() - _NEGLIGIBLE), self.most)
        if count and self.graphs and np.count_nonzero(wanted) <= self.graphs[-1]:
            return self.graphs[bisect_left(self.graphs, min(count, self.graphs[-1]))]
        return count

    def learn(self, before: np.ndarray, after: np.ndarray) -> None:
        """Count the steps that ended a block although they did not have to."""
        free = (after[:, column.TAKEN] > before[:, column.TAKEN]) & ~self._must_end(before)
        if free.any():
            ended = after[:, column.BLOCK] > before[:, column.BLOCK]
            self.early = _MEMORY * self.early + np.count_nonzero(free & ended)
            self.chances = _MEMORY * self.chances + np.count_nonzero(free)

    def _must_end(self, known: np.ndarray) -> np.ndarray:
        return (known[:, column.MASKS] == 1) | (known[:, column.STEP] + 1 >= self.allowed)
