"""A budget's state machine on the host, which reads prompts and replays outputs.

Markers are matched by shift-and: they lie end to end, and bit i says that the latest tokens spell
one of them up to its token i. That needs no history, and handles markers that overlap themselves.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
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


class _Automaton(NamedTuple):
    """The tables that depend only on the markers and the close. Most requests share them."""

    heads: int  # a bit for each marker's first token
    opens: int  # for the start's last
    ends: int  # for each end's last
    in_markers: dict[int, int]
    in_close: dict[int, int]
    words: np.ndarray  # a slot, less its state and budget


@dataclass(frozen=True)
class Rules:
    budget: int
    start: Sequence[int]  # empty if no block may open
    ends: Sequence[Sequence[int]]  # the end marker, and the exits
    close: Sequence[int]
    _automaton: _Automaton = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        automaton = _build(tuple(self.close), tuple(self.start), *map(tuple, self.ends))
        object.__setattr__(self, "_automaton", automaton)

    def after_prompt(self, prompt: Sequence[int]) -> State | None:
        """Return the state at the prompt's end, or None if the prompt has no start marker."""
        ids = array("q", prompt)
        text, marker = ids.tobytes(), array("q", self.start).tobytes()
        found = text.rfind(marker)
        while found > 0 and found % ids.itemsize:  # bytes that straddle tokens
            found = text.rfind(marker, 0, found + len(marker) - 1)
        if found < 0:
            return None
        rest = ids[(found + len(marker)) // ids.itemsize :]
        return self._read(State(spent=0), rest, forces=False)[0]

    def replay(self, state: State, tokens: Iterable[int]) -> tuple[State, int]:
        """Return the state after output `tokens`, and how many forced closes began in them."""
        return self._read(state, tokens, forces=True)

    def cut(self, state: State) -> State:
        """Return a state in which an open block's budget ends with the next token."""
        is_open = CLOSED < state.spent < self.budget
        return state._replace(spent=self.budget - 1) if is_open else state

    def words(self, state: State) -> np.ndarray:
        """Return the row of `BudgetTable` that holds these rules and `state`."""
        words = self._automaton.words.copy()
        words[: RULES_AT + 1] = *state, self.budget
        return words

    def _read(self, state: State, tokens: Iterable[int], forces: bool) -> tuple[State, int]:
        """See `replay`. It runs on the server's event loop, so a token in no marker is cheap."""
        (marks, begun, spent, at), budget, forced = state, self.budget, 0
        in_markers, in_close = self._automaton.in_markers, self._automaton.in_close
        for token in tokens:
            if spent >= budget and forces:
                forced += spent == budget
                marks = begun = 0
                spent, at = (CLOSED, 0) if at + 1 == len(self.close) else (budget + 1, at + 1)
            elif token in in_markers or token in in_close:
                marks, begun, spent, at = self._match(marks, begun, spent, token)
            else:
                marks = begun = at = 0
                spent += CLOSED < spent < budget
        return State(marks, begun, spent, at), forced

    def _match(self, marks: int, begun: int, spent: int, token: int) -> State:
        """Return the state after one token that was not forced."""
        heads, opens, ends, in_markers, in_close, _ = self._automaton
        marks = (marks << 1 | heads) & in_markers.get(token, 0)
        if spent == CLOSED:
            return State(spent=0) if marks & opens else State(marks)
        begun = (begun << 1 | 1) & in_close.get(token, 0)
        at = begun.bit_length()
        if marks & ends or at == len(self.close):
            return State()
        return State(marks, begun, min(spent + 1, self.budget), at)


@lru_cache(maxsize=64)
def _build(close: tuple[int, ...], *markers: tuple[int, ...]) -> _Automaton:
    """Return the tables for `close` and `markers`, of which the first is the start marker."""
    tokens = list(chain(*markers))
    if len(tokens) > MAX_MARKER_TOKENS:
        raise ValueError(
            f"thinking_start, thinking_end and thinking_exits have {len(tokens)} tokens together, "
            f"and the limit is {MAX_MARKER_TOKENS}"
        )
    if len(close) > MAX_CLOSE_TOKENS:
        raise ValueError(
            f"thinking_close has {len(close)} tokens, and the limit is {MAX_CLOSE_TOKENS}"
        )
    bounds = list(accumulate(map(len, markers), initial=0))
    heads = sum(1 << bound for bound in set(bounds[:-1]))
    bits = heads, 1 << bounds[1] >> 1, sum(1 << bound >> 1 for bound in bounds[2:])
    words = np.full(WORDS, -1, np.int64)
    for at, part in (RULES_AT + 1, (*bits, len(close))), (MARKERS_AT, tokens), (CLOSE_AT, close):
        words[at : at + len(part)] = part
    return _Automaton(*bits, _places(tokens), _places(close[:MAX_MARKER_TOKENS]), words)


def _places(tokens: Sequence[int]) -> dict[int, int]:
    """Return for each token a bit mask of the places that hold it."""
    places: dict[int, int] = defaultdict(int)
    for place, token in enumerate(tokens):
        places[token] |= 1 << place
    return places
