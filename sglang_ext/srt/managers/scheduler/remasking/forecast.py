"""How many rows the next pass should have, before the results of those under way are known.

The device shares out whatever rows it gets. With too few, a block waits for a later pass, and with
too many, some are idle. Neither changes a token.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.progress import shared_rows, wanted_rows

_MEMORY = 0.9  # how much of the count of early endings is kept from one pass to the next
_NEGLIGIBLE = 0.05  # rows


class Forecast:
    def __init__(self, slots: int, block: int, most: int, graphs: Sequence[int]) -> None:
        """`graphs` are the counts of rows that have a CUDA graph, in rising order."""
        self.block, self.most, self.graphs = block, most, graphs
        self.allowed = np.zeros(slots, np.int32)  # steps for a block
        self.guess = np.zeros((slots, column.HEAD), np.int32)  # if no block ends early
        self.unsure = 0  # blocks that the last pass may have ended, and that would then be stored
        self.early = self.chances = 0.0

    def rows(self) -> int:
        wanted = wanted_rows(self.guess)
        running, likely = np.count_nonzero(wanted), self.unsure * self.early / max(self.chances, 1)
        if not running:
            return 0
        count = min(int(wanted.sum()) + math.ceil(likely - _NEGLIGIBLE), self.most)
        if count and self.graphs and running <= self.graphs[-1]:
            return self.graphs[bisect_left(self.graphs, min(count, self.graphs[-1]))]
        return count

    def follow(self, slots: np.ndarray, rows: int) -> None:
        """Guess the result of a pass that was launched for the `slots` that are true."""
        guess, wanted = self.guess, wanted_rows(self.guess) * slots
        given = shared_rows(wanted, rows)
        denoises = (given == wanted) & (wanted > 0)
        ends = denoises & self._must_end(guess)
        stored, block, end, step, masks, _ = guess.T
        self.unsure = int(np.count_nonzero((denoises ^ ends) & (block + 1 < end)))
        stored += given - denoises
        block += ends
        step += denoises
        masks -= denoises
        step[ends], masks[ends] = 0, self.block

    def learn(self, before: np.ndarray, after: np.ndarray) -> None:
        """Start again from a pass's result, and count the blocks that it ended early."""
        self.guess, self.unsure = after.copy(), 0
        free = (after[:, column.TAKEN] > before[:, column.TAKEN]) & ~self._must_end(before)
        if chances := np.count_nonzero(free):
            ended = after[:, column.BLOCK] > before[:, column.BLOCK]
            self.early = _MEMORY * self.early + np.count_nonzero(free & ended)
            self.chances = _MEMORY * self.chances + chances

    def _must_end(self, known: np.ndarray) -> np.ndarray:
        return (known[:, column.MASKS] == 1) | (known[:, column.STEP] + 1 >= self.allowed)
