"""Triton pieces that reduce a row, whatever made its logits: softmax sums and exact top-k.

Widths and k are run-time values, so no request compiles a kernel.
"""

import triton
import triton.language as tl

# Stands for minus infinity inside the kernels, where 0 * inf would poison a sum.
MASKED = tl.constexpr(-3.0e38)
_LIVE = tl.constexpr(-2.9e38)
_HUGE = tl.constexpr(1.0e37)
_LOG2_E = tl.constexpr(1.4426950408889634)
# A sort may take this many values beyond k, which saves most of the search for the exact cutoff.
SORT_SLACK = tl.constexpr(32)


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Finite stand-ins for infinities and NaN, so that a selection always finds k values."""
    return tl.where(values > MASKED, tl.minimum(values, _HUGE), MASKED)


@triton.jit
def unmasked(values: tl.tensor) -> tl.tensor:
    return tl.where(values < _LIVE, -float("inf"), values)


@triton.jit
def decay(gap: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """exp(gap * factor)."""
    return tl.exp2(gap * (factor * _LOG2_E))


@triton.jit
def merge_splits(
    partials: tl.tensor, splits: tl.tensor, factor: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merge one row's `partials` [5, SPLITS] into peak, log-sum, argmax, entropy and tokens ahead.

    Per split they are: the peak, sum(e), the argmax, sum(e * (logit - peak)) and the count
    ahead, where e = exp((logit - peak) * factor). Ids and counts are int32 bits.
    """
    split = tl.arange(0, SPLITS)
    used = split < splits
    peaks = tl.load(partials + split, used, MASKED)
    totals = tl.load(partials + SPLITS + split, used, 0.0)
    ids = tl.load(partials + 2 * SPLITS + split, used, 0.0).to(tl.int32, bitcast=True)
    moments = tl.load(partials + 3 * SPLITS + split, used, 0.0)
    ahead = tl.load(partials + 4 * SPLITS + split, used, 0.0).to(tl.int32, bitcast=True)

    peak = tl.max(peaks)
    shares = decay(peaks - peak, factor)
    total = tl.sum(shares * totals)
    moment = tl.sum(shares * moments + (shares * totals) * (peaks - peak))
    argmax = tl.min(tl.where(used & (peaks == peak), ids, 2**31 - 1))
    log_sum = tl.log(total)
    return peak, log_sum, argmax, log_sum - factor * moment / total, tl.sum(ahead)


@triton.jit
def select_largest(
    values: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    most: tl.tensor,
    guess: tl.tensor,
    positions: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write, ascending, the positions of the largest `values` [width]: from k to `most` of them.

    Bisects for a cutoff by counting, from cache, and sorts nothing. Ties go to the lowest
    position. `guess` is a likely lower bound of the k-th value. `width` is a multiple of 16 and
    the values are `ordered`. Returns the count written, and a lower bound of those values.
    """
    lanes = tl.arange(0, BLOCK)
    guess = tl.maximum(guess, _LIVE)
    counts = tl.zeros([BLOCK], tl.int32)
    lows = tl.full([BLOCK], _HUGE, tl.float32)
    highs = tl.full([BLOCK], MASKED, tl.float32)
    for start in range(0, width, BLOCK):
        block = tl.load(values + start + lanes, start + lanes < width, MASKED)
        counts += (block >= guess).to(tl.int32)
        lows = tl.minimum(lows, tl.where(block >= guess, block, _HUGE))
        highs = tl.maximum(highs, block)
    count, top = tl.sum(counts), tl.max(highs)

    # Throughout: `above` < k values reach `high`, and `reached` >= k values reach `low`.
    enough = count >= k
    low = tl.where(enough, tl.min(lows), MASKED)
    high = tl.where(enough, top + tl.abs(top) * 1e-6 + 1e-30, guess)
    reached = tl.where(enough, count, width)
    above = tl.where(enough, 0, count)
    middle = 0.5 * low + 0.5 * high
    while (reached > most) & (middle > low) & (middle < high) & (high > _LIVE):
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, width, BLOCK):
            block = tl.load(values + start + lanes, start + lanes < width, MASKED)
            counts += (block >= middle).to(tl.int32)
        count = tl.sum(counts)
        enough = count >= k
        low, reached = tl.where(enough, middle, low), tl.where(enough, count, reached)
        high, above = tl.where(enough, high, middle), tl.where(enough, above, count)
        middle = 0.5 * low + 0.5 * high

    # Values between the two bounds either all fit or are all equal: take the first that fit.
    room = most - above
    seen_above = 0
    seen_between = 0
    for start in range(0, width, BLOCK):
        block = tl.load(values + start + lanes, start + lanes < width, -float("inf"))
        is_above = block >= high
        is_between = (block >= low) & (block < high)
        both = is_above.to(tl.int32) + (is_between.to(tl.int32) << 16)
        running = tl.cumsum(both)
        nth_above = seen_above + (running & 0xFFFF)
        nth_between = seen_between + (running >> 16)
        slot = nth_above + tl.minimum(nth_between, room) - 1
        tl.store(positions + slot, start + lanes, is_above | (is_between & (nth_between <= room)))
        found = tl.sum(both)
        seen_above += found & 0xFFFF
        seen_between += found >> 16
    tl.debug_barrier()
    return tl.minimum(reached, most), low


@triton.jit
def place_in_order(
    values: tl.tensor, positions: tl.tensor, count: tl.tensor, start: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Value, position and descending rank of `TILE` selected entries, from `start` on.

    A rank is the number of entries that beat one: quadratic, but it needs no compile-time size.
    """
    mine = start + tl.arange(0, TILE)
    position = tl.load(positions + mine, mine < count, 0)
    value = tl.load(values + position, mine < count, -float("inf"))
    beaten = tl.zeros([TILE, 32], tl.int32)
    for other_start in range(0, count, 32):
        other = other_start + tl.arange(0, 32)
        rival = tl.load(values + tl.load(positions + other, other < count, 0))
        rival = tl.where(other < count, rival, -float("inf"))[None, :]
        earlier = other[None, :] < mine[:, None]
        beaten += ((rival > value[:, None]) | (earlier & (rival == value[:, None]))).to(tl.int32)
    return value, position, tl.sum(beaten, 1)
