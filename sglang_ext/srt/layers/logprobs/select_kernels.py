"""Exact top-k of one row in Triton, with ties to the lowest id.

A cutoff is searched for by counting, the few values that reach it are compacted, and those are
ranked against each other. Widths and k are run-time values, so no request compiles a kernel.
Values must be `ordered`, and lie in scratch memory: ties that lose are overwritten.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.softmax_kernels import (
    HUGE,
    LIVE,
    MASKED,
    float_at,
    lower_half,
    ordered,
    place_of,
    unmasked,
)

# A sort takes up to this many values beyond k, which saves the search for the exact cutoff.
SORT_SLACK = tl.constexpr(32)
_ABSENT = tl.constexpr(-float("inf"))
_LAST_ID = tl.constexpr(2**31 - 1)


@triton.jit
def _load(values: tl.tensor, position: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(values + position, position < width, _ABSENT)


@triton.jit
def _ids(
    position: tl.tensor, inside: tl.tensor, groups: tl.tensor | None, GROUP: tl.constexpr
) -> tl.tensor:
    """Return the token id at each position: within `groups` of GROUP, or the position itself."""
    if groups is not None:
        position = tl.load(groups + position // GROUP, inside, 0) * GROUP + position % GROUP
    return position


@triton.jit
def _probe(
    low: tl.tensor,
    high: tl.tensor,
    reached: tl.tensor,
    above: tl.tensor,
    goal: tl.tensor,
    spread: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:
    """Return the next cutoff to try between `low` and `high`, or `low` when none is left.

    Logit tails fall off exponentially, so it interpolates the logarithm of the count. Should that
    be slow, every other step halves the floats between the two: 32 halvings reach any.
    """
    share = tl.log(reached / goal) / tl.log(reached / tl.maximum(above, 0.5))
    guess = tl.where(low > LIVE, low + share * (high - low), high - spread * (1 + step))
    trusted = (guess > low) & (guess < high) & ((step < 6) | (step % 2 == 1))
    return tl.where(trusted, guess, float_at(lower_half(place_of(low), place_of(high))))


@triton.jit
def _count(
    values: tl.tensor, width: tl.tensor, cutoff: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return each lane's count of the values that reach `cutoff`."""
    counts = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        counts += tl.where(_load(values, start + tl.arange(0, BLOCK), width) >= cutoff, 1.0, 0.0)
    return counts


@triton.jit
def _drop_ties(
    values: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor | None,
    GROUP: tl.constexpr,
    tied: tl.tensor,
    room: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Erase the values equal to `tied`, but for the `room` of them with the lowest ids."""
    limit = 0
    bit = 1 << 30
    while bit > 0:
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, width, BLOCK):
            position = start + tl.arange(0, BLOCK)
            is_tied = _load(values, position, width) == tied
            is_low = _ids(position, is_tied, groups, GROUP) < limit + bit
            counts += (is_tied & is_low).to(tl.int32)
        limit += tl.where(tl.sum(counts) <= room, bit, 0)
        bit >>= 1
    for start in range(0, width, BLOCK):
        position = start + tl.arange(0, BLOCK)
        is_tied = _load(values, position, width) == tied
        loses = is_tied & (_ids(position, is_tied, groups, GROUP) >= limit)
        tl.store(values + position, _ABSENT, loses)
    tl.debug_barrier()


@triton.jit
def select_largest(
    values: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor | None,
    GROUP: tl.constexpr,
    k: tl.tensor,
    most: tl.tensor,
    positions: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write positions of the largest `values`, from k to `most` of them. Returns the count."""
    lanes = tl.arange(0, BLOCK)
    maxima = tl.full([BLOCK], _ABSENT, tl.float32)
    for start in range(0, width, BLOCK):
        maxima = tl.maximum(maxima, _load(values, start + lanes, width))
    top = tl.max(maxima)
    ceiling = top + tl.abs(top) * 1e-6 + 1e-30
    floor = tl.min(tl.where(maxima > LIVE, maxima, HUGE))
    spread = top - floor

    # Throughout: `reached` >= k values reach `low`, and `above` < k values reach `high`.
    # The lanes' maxima are in registers, and their k-th is a close lower bound of the row's.
    reached = tl.sum(tl.where(maxima > LIVE, 1.0, 0.0))
    low, high, above = tl.where(reached >= k, floor, MASKED), ceiling, 0.0
    step = 0
    while (reached > k) & (step < 8):
        probe = _probe(low, high, reached, above, k + 0.0, spread, step)
        count = tl.sum(tl.where(maxima >= probe, 1.0, 0.0))
        low, reached = tl.where(count >= k, probe, low), tl.where(count >= k, count, reached)
        high, above = tl.where(count >= k, high, probe), tl.where(count >= k, above, count)
        step += 1

    counts = _count(values, width, low, BLOCK)
    reached, high, above = tl.sum(counts), ceiling, 0.0
    step = 0
    while reached > most:
        probe = _probe(low, high, reached, above, (k + most) / 2, spread, step)
        if probe <= low:
            _drop_ties(values, width, groups, GROUP, low, k - above, BLOCK)
        tried = _count(values, width, probe, BLOCK)
        count = tl.sum(tried)
        counts = tl.where(count >= k, tried, counts)
        low, reached = tl.where(count >= k, probe, low), tl.where(count >= k, count, reached)
        high, above = tl.where(count >= k, high, probe), tl.where(count >= k, above, count)
        step += 1

    # Each lane knows how many it keeps, so one scan places them all.
    slot = (tl.cumsum(counts) - counts).to(tl.int32)
    for start in range(0, width, BLOCK):
        kept = _load(values, start + lanes, width) >= low
        tl.store(positions + slot, start + lanes, kept)
        slot += kept.to(tl.int32)
    tl.debug_barrier()
    return reached.to(tl.int32)


@triton.jit
def sort_largest(
    values: tl.tensor,
    groups: tl.tensor,
    picks: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    out: tl.tuple,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the top k of `values` [picks, GROUP] to `out`, best first. See `top_of_row`.

    `scratch` is int32 [2, k + SORT_SLACK]. An entry's place is the number of entries that beat
    it: quadratic, but it needs no compile-time size.
    """
    top_values, top_ids, peak, factor, log_sum = out
    ids, bits = scratch, scratch + k + SORT_SLACK
    count = select_largest(values, picks * GROUP, groups, GROUP, k, k + SORT_SLACK, ids, BLOCK)
    for start in range(0, count, 128):
        entry = start + tl.arange(0, 128)
        position = tl.load(ids + entry, entry < count, 0)
        value = tl.load(values + position)
        tl.debug_barrier()
        tl.store(bits + entry, value.to(tl.int32, bitcast=True), entry < count)
        tl.store(ids + entry, _ids(position, entry < count, groups, GROUP), entry < count)
    tl.debug_barrier()

    for start in range(0, count, TILE):
        mine = start + tl.arange(0, TILE)
        value, token, key = _entries(bits, ids, mine, count)
        beaten = tl.zeros([TILE, 32], tl.int32)
        for other in range(0, count, 32):
            _, _, rival = _entries(bits, ids, other + tl.arange(0, 32), count)
            beaten += (rival[None, :] > key[:, None]).to(tl.int32)
        place = tl.sum(beaten, 1)
        tl.store(top_values + place, (unmasked(value) - peak) * factor - log_sum, place < k)
        tl.store(top_ids + place, token, place < k)


@triton.jit
def sort_many(
    values: tl.tensor,
    groups: tl.tensor,
    picks: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    out: tl.tuple,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """`sort_largest` for a large k, as a bitonic sort. `scratch` is int32 [SIZE], and SIZE >= 2k.

    With so much slack, the first cutoff that is tried nearly always holds.
    """
    top_values, top_ids, peak, factor, log_sum = out
    count = select_largest(values, picks * GROUP, groups, GROUP, k, SIZE, scratch, BLOCK)
    entry = tl.arange(0, SIZE)
    position = tl.load(scratch + entry, entry < count, 0)
    value = tl.load(values + position, entry < count, _ABSENT)
    token = _ids(position, entry < count, groups, GROUP)
    keys = tl.sort((place_of(value).to(tl.int64) << 32) + (token ^ _LAST_ID), descending=True)
    value = unmasked(float_at((keys >> 32).to(tl.int32)))
    tl.store(top_values + entry, (value - peak) * factor - log_sum, entry < k)
    tl.store(top_ids + entry, ~keys & _LAST_ID, entry < k)


@triton.jit
def top_of_row(
    row: tl.tensor,
    vocab: tl.tensor,
    maxima: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    out: tl.tuple,
    GROUP: tl.constexpr,
    MANY: tl.constexpr,
) -> None:
    """Write the top k of a stored `row`, reading only the k groups with the highest `maxima`.

    `out` is (values, ids, peak, factor, log_sum): a value is `(logit - peak) * factor - log_sum`.
    Scratch memory follows `maxima` [width]. MANY is the size of `sort_many`, or 0.
    """
    picks = tl.minimum(k, tl.cdiv(vocab, GROUP))
    finalists = maxima + width
    picked = (finalists + picks * GROUP).to(tl.pointer_type(tl.int32))
    select_largest(maxima, width, None, 1, picks, picks, picked, 2048 if MANY else 512)
    columns = tl.arange(0, GROUP)[None, :]
    for start in range(0, picks, 64 if MANY else 32):
        pick = start + tl.arange(0, 64 if MANY else 32)[:, None]
        ids = tl.load(picked + pick, pick < picks, 0) * GROUP + columns
        logits = tl.load(row + ids, ids < vocab, -float("inf")).to(tl.float32)
        tl.store(finalists + pick * GROUP + columns, ordered(logits), pick < picks)
    tl.debug_barrier()
    if MANY:
        sort_many(finalists, picked, picks, k, picked + picks, out, GROUP, 2048, MANY)
    else:
        sort_largest(finalists, picked, picks, k, picked + picks, out, GROUP, 512, 32)


@triton.jit
def _entries(
    bits: tl.tensor, ids: tl.tensor, entry: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return value, id, and a key that orders by both. Entries beyond `count` sort last."""
    value = tl.load(bits + entry, entry < count, 0).to(tl.float32, bitcast=True)
    value = tl.where(entry < count, value, _ABSENT)
    token = tl.load(ids + entry, entry < count, 0)
    return value, token, (place_of(value).to(tl.int64) << 32) - token
