"""A budget's state machine on the host, which reads prompts and replays outputs.

Markers are matched by shift-and: they lie end to end, and bit i says that the latest tokens spell
one of them up to its token i. That needs no history, and handles markers that overlap themselves.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

# Bits of an int64 that stay clear of its sign when they are shifted.
MAX_MARKER_TOKENS = 62
MAX_CLOSE_TOKENS = 256
CLOSED = -1
# A slot's words on the device: the state, the rules' five numbers, the markers and the close.
RULES_AT, MARKERS_AT, CLOSE_AT, WORDS = 4, 16, 80, 80 + MAX_CLOSE_TOKENS


class State(NamedTuple):
    marks: int = 0  # how far the latest tokens spell each marker
    begun: int = 0  # the same, for the close
    spent: int = CLOSED  # tokens in the open block; the budget plus one while the close is forced
    at: int = 0  # tokens of the close that are there already


@dataclass(frozen=True)
class Rules:
    budget: int
    start: Sequence[int]  # empty if no block may open
    ends: Sequence[Sequence[int]]  # the end marker, and the exits
    close: Sequence[int]

    def __post_init__(self) -> None:
        if (total := len(self._markers)) > MAX_MARKER_TOKENS:
            raise ValueError(
                f"thinking_start, thinking_end and thinking_exits have {total} tokens together, "
                f"and the limit is {MAX_MARKER_TOKENS}"
            )
        if len(self.close) > MAX_CLOSE_TOKENS:
            raise ValueError(
                f"thinking_close has {len(self.close)} tokens, and the limit is {MAX_CLOSE_TOKENS}"
            )

    def after_prompt(self, prompt: Sequence[int]) -> State | None:
        """The state that the prompt's last start marker leads to, or None if it has none."""
        ids, length = np.asarray(prompt, np.int64), len(self.start)
        found = np.ones(max(0, len(ids) - length + 1), bool)
        for offset, token in enumerate(self.start):
            found &= ids[offset : offset + len(found)] == token
        if not found.any():
            return None
        rest = ids[np.flatnonzero(found)[-1] + length :].tolist()
        return self._read(State(spent=0), rest, forces=False)[0]

    def replay(self, state: State, tokens: Iterable[int]) -> tuple[State, int]:
        """The state after some output `tokens`, and how many forced closes began among them."""
        return self._read(state, tokens, forces=True)

    def words(self, state: State) -> np.ndarray:
        """A slot of `BudgetTable`."""
        words = np.full(WORDS, -1, np.int64)
        numbers = (*state, self.budget, *self._bits, len(self.close))
        for at, part in (0, numbers), (MARKERS_AT, self._markers), (CLOSE_AT, self.close):
            words[at : at + len(part)] = part
        return words

    def _read(self, state: State, tokens: Iterable[int], forces: bool) -> tuple[State, int]:
        """This runs on the server's event loop, so a token in no marker costs it the least."""
        (marks, begun, spent, at), budget, forced = state, self.budget, 0
        for token in tokens:
            if spent >= budget and forces:
                forced += spent == budget
                marks = begun = 0
                spent, at = (CLOSED, 0) if at + 1 == len(self.close) else (budget + 1, at + 1)
            elif token in self._in_markers or token in self._in_close:
                marks, begun, spent, at = self._match(marks, begun, spent, token)
            else:
                marks = begun = at = 0
                spent += CLOSED < spent < budget
        return State(marks, begun, spent, at), forced

    def _match(self, marks: int, begun: int, spent: int, token: int) -> State:
        """One token that was not forced."""
        heads, opens, ends = self._bits
        marks = (marks << 1 | heads) & self._in_markers.get(token, 0)
        if spent == CLOSED:
            return State(spent=0) if marks & opens else State(marks)
        begun = (begun << 1 | 1) & self._in_close.get(token, 0)
        at = begun.bit_length()
        if marks & ends or at == len(self.close):
            return State()
        return State(marks, begun, min(spent + 1, self.budget), at)

    @cached_property
    def _markers(self) -> list[int]:
        return list(chain(self.start, *self.ends))

    @cached_property
    def _bits(self) -> tuple[int, int, int]:
        """The markers' first tokens, the start's last, and the ends' last."""
        bounds = list(accumulate(map(len, [self.start, *self.ends]), initial=0))
        heads = sum(1 << bound for bound in set(bounds[:-1]))
        return heads, 1 << bounds[1] >> 1, sum(1 << bound >> 1 for bound in bounds[2:])

    @cached_property
    def _in_markers(self) -> dict[int, int]:
        return _places(self._markers)

    @cached_property
    def _in_close(self) -> dict[int, int]:
        return _places(self.close[:MAX_MARKER_TOKENS])


class Thought(NamedTuple):
    """A request's rules, and a state under them."""

    rules: Rules
    state: State


def _places(tokens: Sequence[int]) -> dict[int, int]:
    """For each token, a bit per place that holds it."""
    places: dict[int, int] = defaultdict(int)
    for place, token in enumerate(tokens):
        places[token] |= 1 << place
    return places
