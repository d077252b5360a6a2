"""Detection of a thinking block that repeats itself. It runs on the host, a few tokens late."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sglang_ext.srt.layers.thinking.rules import CLOSED, Rules, State

MAX_RUN_TOKENS, MIN_LOOP_TOKENS = 512, 64
# New tokens between two looks. With the steps in flight, a close is then under 64 tokens late.
_INTERVAL = 16
_SLICE = 1024


class Repeats:
    """Finds where a growing text ends with `count` or more copies of one run."""

    def __init__(self, count: int) -> None:
        lengths = np.arange(1, MAX_RUN_TOKENS + 1)
        # In n copies of p tokens, the last (n - 1) * p each equal the token p places before.
        self.needed = (np.maximum(count, -(-MIN_LOOP_TOKENS // lengths)) - 1) * lengths
        self.matched = np.zeros(MAX_RUN_TOKENS, np.int64)
        self.recent = np.full(MAX_RUN_TOKENS, -1)

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """Return for each token whether a loop ends at it."""
        found = np.zeros(len(tokens), bool)
        for start in range(0, len(tokens), _SLICE):
            ids = np.concatenate([self.recent, tokens[start : start + _SLICE]])
            earlier = sliding_window_view(ids[-2::-1], MAX_RUN_TOKENS)[::-1]
            same = earlier == ids[MAX_RUN_TOKENS:, None]
            place = np.arange(1, len(same) + 1)[:, None]
            matched = place - np.maximum.accumulate(np.where(same, -self.matched, place))
            found[start : start + _SLICE] = (matched >= self.needed).any(1)
            self.matched, self.recent = matched[-1], ids[-MAX_RUN_TOKENS:]
        return found


class LoopWatch:
    """Follows one request's output, and remembers where the device was told to cut a block.

    It reads all but the last token, since a cut takes effect just before that one.
    """

    def __init__(self, rules: Rules, state: State, prompt: Sequence[int], repeats: int) -> None:
        self.rules, self.prompt, self.count = rules, prompt, repeats
        self._state, self._read, self._closes = state, 0, 0
        self._cuts: list[int] = []
        self._block: int | None = None  # where it begins in the output; below 0, in the prompt
        self._repeats: Repeats | None = None  # None once that block has been reported

    def loops(self, output: Sequence[int]) -> bool:
        """Return whether the open block loops. Each block is reported only once."""
        first, stop = self._read, len(output) - 1
        if stop - first < _INTERVAL:
            return False
        (self._state, self._closes), self._read = self.replay(output, stop), stop
        if not CLOSED < self._state.spent < self.rules.budget:
            return False
        found = False
        if (block := stop - self._state.spent) != self._block:
            self._block, self._repeats, first = block, Repeats(self.count), max(block, 0)
            if block < 0:
                opening = self.prompt[max(block, -MAX_RUN_TOKENS * self.count) :]
                found = self._repeats.read(opening)[-1]
        if self._repeats is None or not (found or self._repeats.read(output[first:stop]).any()):
            return False
        self._repeats = None
        return True

    def cut_at(self, position: int) -> None:
        """Note that `BudgetTable.cut` ran in the step that begins at this output position."""
        self._cuts.append(position - 1)

    def replay(self, output: Sequence[int], stop: int) -> tuple[State, int]:
        """Return the state after `stop` tokens, and how many forced closes began among them."""
        state, start, closes = self._state, self._read, self._closes
        for cut in self._cuts:
            if start <= cut < stop:
                state, begun = self.rules.replay(state, output[start:cut])
                state, start, closes = self.rules.cut(state), cut, closes + begun
        state, begun = self.rules.replay(state, output[start:stop])
        return state, closes + begun
