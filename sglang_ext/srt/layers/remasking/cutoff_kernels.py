"""The exact cutoffs of top-k and top-p in Triton, without a sort.

Both are the largest logit at which a measure of the tokens from there up, their count or their
mass, reaches a goal. The first pass's window holds it for a small k or a peaked row. Otherwise a
sample of the row says where to put the next window, and each miss gives an exact measure that
corrects the following guess. The sample decides only how many passes it takes.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.logprobs.reduce_kernels import MASKED, decay
from sglang_ext.srt.layers.remasking.sweep_kernels import Row, Window, read, sweep

_RUNS, _RUN = tl.constexpr(512), tl.constexpr(16)
# A pivot is aimed this many tokens above the cutoff, which puts the cutoff mid-window.
_LEAD = tl.constexpr(320.0)


@triton.jit
def _place(value: tl.tensor) -> tl.tensor:
    """A float's number among all floats, counted from 0."""
    magnitude = tl.abs(value).to(tl.int32, bitcast=True)
    return tl.where(value < 0, -magnitude, magnitude)


@triton.jit
def _value(place: tl.tensor) -> tl.tensor:
    return tl.where(place < 0, -place | -(2**31), place).to(tl.float32, bitcast=True)


@triton.jit
def _upper_half(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean of two places, rounded up, where their sum could overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _measures(row: Row, values: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    return tl.full([], 1.0, tl.float32) if BY_COUNT else decay(values - row.peak, row.factor)


@triton.jit
def _within(row: Row, window: Window, cutoff: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    """The measure of the window's own tokens, from `cutoff` up to the pivot."""
    return tl.sum(
        tl.where(window.first >= cutoff, _measures(row, window.first, BY_COUNT), 0.0)
        + tl.where(window.second >= cutoff, _measures(row, window.second, BY_COUNT), 0.0)
        + tl.where(window.third >= cutoff, _measures(row, window.third, BY_COUNT), 0.0)
    )


@triton.jit
def _span(row: Row, window: Window, BY_COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The window's floor, the measure from its pivot up, and the measure above its floor."""
    floor = tl.max(window.fourth)
    above = tl.sum(window.counts if BY_COUNT else window.masses)
    return floor, above, above + _within(row, window, _value(_place(floor) + 1), BY_COUNT)


@triton.jit
def _aim(
    row: Row,
    low: tl.tensor,
    high: tl.tensor,
    need: tl.tensor,
    total: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """A pivot above `low` and at most `high`, or `high` itself if the two have met.

    The tokens from `low` to `high` measure `total`, and the cutoff keeps `need` of that.
    """
    pivot = high
    if need > _measures(row, high, BY_COUNT) * _LEAD:
        entry = tl.arange(0, _RUNS * _RUN)
        ids = entry // _RUN * tl.cdiv(VOCAB, _RUN) // _RUNS * _RUN + entry % _RUN
        sample = read(row.logits, ids, row.mask_id, VOCAB)
        sample = tl.where((sample >= low) & (sample <= high), sample, -float("inf"))
        measures = tl.where(sample >= low, _measures(row, sample, BY_COUNT), 0.0)
        sampled = tl.sum(measures)
        if sampled > 0:
            lower, upper = _place(low), _place(high)
            while lower < upper:
                middle = _upper_half(lower, upper)
                share = tl.sum(tl.where(sample >= _value(middle), measures, 0.0)) / sampled
                enough = share * total + _measures(row, _value(middle), BY_COUNT) * _LEAD >= need
                lower, upper = tl.where(enough, middle, lower), tl.where(enough, upper, middle - 1)
            pivot = tl.minimum(_value(lower + 1), high)
    return pivot


@triton.jit
def find_cutoff(
    row: Row,
    window: Window,
    low: tl.tensor,
    total: tl.tensor,
    goal: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, Window]:
    """The cutoff for `goal` and a window that holds it. The tokens from `low` up measure `total`.

    Throughout, the cutoff lies from `low` to `high`, and the tokens above `high` measure `short`.
    Each pass moves one of the two, so the search ends even where sums round inconsistently.
    """
    high, short = row.peak, 0.0
    floor, above, reached = _span(row, window, BY_COUNT)
    while tl.where(
        above >= goal, window.pivot < high, (reached < goal) & (floor >= low) & (floor > MASKED)
    ):
        if above >= goal:
            low, total = window.pivot, above
        else:
            high, short = floor, reached
        pivot = _aim(row, low, high, goal - short, total - short, BY_COUNT, VOCAB)
        window = sweep(row, pivot, VOCAB)
        floor, above, reached = _span(row, window, BY_COUNT)

    lower = tl.maximum(_place(floor) + 1, _place(low))
    upper = _place(tl.minimum(window.pivot, row.peak))
    while lower < upper:
        middle = _upper_half(lower, upper)
        enough = above + _within(row, window, _value(middle), BY_COUNT) >= goal
        lower, upper = tl.where(enough, middle, lower), tl.where(enough, upper, middle - 1)
    return _value(lower), window
