"""Triton pieces that the kernels share: the online softmax, and the bisection of floats."""

import triton
import triton.language as tl

# Stands for minus infinity inside the kernels, where 0 * inf would poison a sum.
MASKED = tl.constexpr(-3.0e38)
LIVE = tl.constexpr(-2.9e38)
HUGE = tl.constexpr(1.0e37)
FLOOR = tl.constexpr(-1.0e30)  # the same for a logprob, which leaves room to add them
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Return `values` with infinities and NaN made finite, so that a selection finds k of them."""
    return tl.where(values > MASKED, tl.minimum(values, HUGE), MASKED)


@triton.jit
def unmasked(values: tl.tensor) -> tl.tensor:
    return tl.where(values < LIVE, -float("inf"), values)


@triton.jit
def decay(gap: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Return exp(gap * factor)."""
    return tl.exp2(gap * (factor * LOG2_E))


@triton.jit
def rebase(
    totals: tl.tensor, moments: tl.tensor, gap: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the online softmax's two sums after its peak has risen by `-gap`.

    The sums are sum(e) and sum(e * (logit - peak)), where e = exp((logit - peak) * factor).
    """
    shrink = decay(gap, factor)
    return shrink * totals, shrink * moments + (shrink * totals) * gap


@triton.jit
def merge_splits(
    partials: tl.tensor, splits: tl.tensor, factor: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merge one row's `partials` [5, SPLITS] into peak, log-sum, argmax, entropy and tokens ahead.

    Per split they are: the peak, the total of `rebase`, the argmax, its moment, and the count
    ahead. Ids and counts are int32 bits.
    """
    split = tl.arange(0, SPLITS)
    used = split < splits
    peaks = tl.load(partials + split, used, MASKED)
    totals = tl.load(partials + SPLITS + split, used, 0.0)
    ids = tl.load(partials + 2 * SPLITS + split, used, 0.0).to(tl.int32, bitcast=True)
    moments = tl.load(partials + 3 * SPLITS + split, used, 0.0)
    ahead = tl.load(partials + 4 * SPLITS + split, used, 0.0).to(tl.int32, bitcast=True)

    peak = tl.max(peaks)
    totals, moments = rebase(totals, moments, peaks - peak, factor)
    total, moment = tl.sum(totals), tl.sum(moments)
    argmax = tl.min(tl.where(used & (peaks == peak), ids, 2**31 - 1))
    log_sum = tl.log(total)
    return peak, log_sum, argmax, log_sum - factor * moment / total, tl.sum(ahead)


@triton.jit
def place_of(value: tl.tensor) -> tl.tensor:
    """Return an int32 that orders as the float does. Neighbouring floats differ by 1."""
    magnitude = tl.abs(value).to(tl.int32, bitcast=True)
    return tl.where(value < 0, -magnitude, magnitude)


@triton.jit
def float_at(place: tl.tensor) -> tl.tensor:
    return tl.where(place < 0, -place | -(2**31), place).to(tl.float32, bitcast=True)


@triton.jit
def lower_half(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return the mean of two places, rounded down, without overflow."""
    return (low & high) + ((low ^ high) >> 1)
