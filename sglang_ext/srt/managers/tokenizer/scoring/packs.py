"""Short items as packs: one request that holds many, with each shared beginning only once.

Items `A B C` and `A B D` are sent as `A B C D`, with a mask that lets `D` attend to `A B` but not
to `C`. Sorted by context, the tokens that attend to a token follow it in one run, so that mask is
one number for each token.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.srt.managers.io_struct import PackLayout, PackLimits, ScoredItem
from sglang_ext.srt.managers.tokenizer.scoring.call import Guidance, Sequences, bounds_of, ranges

# Fewer items cost little as requests of their own, which leave their contexts in the prefix cache.
MIN_ITEMS = 64
# An item that computes more tokens than this pays for its own request.
_MOST_OWN_TOKENS = 512
# A beginning of this length is computed once for all packs, and kept in the prefix cache.
LONG_ROOT = 32
# In a pack each item computes its own negative context. Longer ones gain more from the cache.
_LONGEST_NEGATIVE = 128


class Pack(NamedTuple):
    items: np.ndarray
    shared: np.ndarray  # the tokens that each has from the one before it
    root: int  # the tokens that all begin with
    common: int  # those of them that other packs begin with too

    def request(
        self, sequences: Sequences, candidate_ids: bytes | None, guidance: Guidance | None = None
    ) -> tuple[np.ndarray, ScoredItem]:
        """Return the ids to feed, and the `ScoredItem` that describes them."""
        ids, depths, ends, targets, places = _lay_out(sequences, self.items, self.shared)
        guided: tuple[Any, ...] = ()
        if guidance is not None:  # the negative sequences follow, and share nothing
            other = _lay_out(guidance.negatives, self.items, np.zeros_like(self.shared))
            guided, ends = (
                (_int32(other[4] + len(ids)), guidance.scale),
                np.r_[ends, other[2] + len(ids)],
            )
            ids, depths = np.r_[ids, other[0]], np.r_[depths, other[1]]
        layout = PackLayout(self.root, _int32(depths), _int32(ends), _int32(targets), *guided)
        return ids, ScoredItem(0, len(ids), candidate_ids, _int32(places), layout)


def _lay_out(sequences: Sequences, items: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each token's id, depth and end, and each scored token's id and position."""
    own, origins = sequences.fed[items] - shared, sequences.bounds[items]
    offsets, depths = bounds_of(own), ranges(shared, own)
    ids = sequences.ids[depths + origins.repeat(own)]
    ends = offsets[_first_at_most(shared, np.arange(1, len(items) + 1).repeat(own), depths)]
    counts = sequences.scored[items]
    positions = sequences.positions[ranges(sequences.scored_bounds[items], counts)]
    targets = sequences.ids[positions + origins.repeat(counts)]
    return ids, depths, ends, targets, positions + (offsets[:-1] - shared).repeat(counts)


def plan(
    sequences: Sequences, items: np.ndarray, limits: PackLimits, guidance: Guidance | None = None
) -> list[Pack]:
    """Return packs of the `items` that gain by it."""
    sizes = sequences.fed
    if guidance is not None:
        negatives = guidance.negatives
        items, sizes = items[negatives.starts[items] < _LONGEST_NEGATIVE], sizes + negatives.fed
    items = items[sizes[items] <= limits.longest]
    if len(items) < MIN_ITEMS:
        return []
    items, shared, context = by_context(sequences, items)
    # The first item of a context pays for all of it, so a context's items go together.
    own = np.bincount(context, sequences.fed[items] - shared) / np.bincount(context)
    tails = sequences.fed[items] - sequences.starts[items]
    is_short = (own[context] <= _MOST_OWN_TOKENS) | (sequences.starts[items] == 0)
    is_short &= tails <= _MOST_OWN_TOKENS
    if is_short.sum() < MIN_ITEMS:
        return []
    if not is_short.all():
        items, shared, _ = by_context(sequences, items[is_short])
    return list(_cut(sequences, items, shared, sizes, limits.tokens))


def by_context(
    sequences: Sequences, items: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted items, what each shares with the one before, and its context's rank."""
    data, origins = sequences.ids.tobytes(), 4 * sequences.bounds[items]
    spans = map(slice, origins.tolist(), (origins + 4 * sequences.starts[items]).tolist())
    keys = list(map(data.__getitem__, spans))
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    context = np.fromiter(map(ranks.__getitem__, keys), np.int64, len(keys))
    order = context.argsort(kind="stable")
    items, context = items[order], context[order]
    shared, firsts = sequences.starts[items], np.flatnonzero(np.diff(context, prepend=-1))
    shared[firsts] = np.r_[0, _common(sequences, items[firsts[:-1]], items[firsts[1:]])]
    return items, shared, context


def _common(sequences: Sequences, these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Return the length of the beginning that each pair of contexts has in common."""
    most = np.minimum(sequences.starts[these], sequences.starts[those])
    one, other = (sequences.ids[ranges(sequences.bounds[side], most)] for side in (these, those))
    differing, bounds = np.r_[np.flatnonzero(one != other), len(one)], bounds_of(most)[:-1]
    return np.minimum(differing[differing.searchsorted(bounds)] - bounds, most)


def _cut(
    sequences: Sequences, items: np.ndarray, shared: np.ndarray, sizes: np.ndarray, size: int
) -> Iterator[Pack]:
    """A pack ends where little is shared, and one with a long root has only that root's items."""
    offsets, start = bounds_of(sizes[items] - shared), 0
    repeats = np.r_[(shared > 0) & (shared == sequences.starts[items]), False]  # a context
    shared = np.r_[shared, 0]
    while start < len(items):
        room = offsets[start] + size - shared[start]
        later = shared[start + 1 : offsets.searchsorted(room, "right")]  # at each possible end
        if len(leaving := np.flatnonzero(later <= shared[start] - LONG_ROOT)):
            later = later[: leaving[0] + 1]
        cheap = later < later.min() + LONG_ROOT
        between = cheap & ~repeats[start + 1 :][: len(later)]
        stop = start + 1 + int(np.flatnonzero(between if between.any() else cheap)[-1])
        within = np.r_[0, shared[start + 1 : stop]]
        root = int(within[1:].min(initial=sequences.starts[items[start]]))
        common = min(root, int(max(shared[start], shared[stop])))
        yield Pack(items[start:stop], within, root, common)
        start = stop


def _first_at_most(values: np.ndarray, starts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return, for each start, the first index from there whose value is at most its limit."""
    least = [np.r_[values, 0]]  # of the 1, 2, 4, ... values from each index on
    while (step := 1 << len(least) - 1) < len(values) and least[-1].any():
        least.append(np.minimum(least[-1], np.r_[least[-1][step:], np.zeros(step, np.int64)]))
    for power in reversed(range(len(least))):
        starts = starts + ((least[power][starts] > limits).astype(np.int64) << power)
    return starts


def _int32(values: np.ndarray) -> bytes:
    return values.astype(np.int32).tobytes()
