"""The exact cutoffs of top-k and top-p in Triton, without a sort.

Both are the largest logit at which a measure of the tokens from there up, their count or their
mass, reaches a goal. The first pass's window holds it for a small k or a peaked row. Otherwise a
sample of the row says where to put the next window, and each miss gives an exact measure that
corrects the following guess. The sample decides only how many passes it takes.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.remasking.sweep_kernels import Row, Window, read, sweep
from sglang_ext.srt.layers.softmax_kernels import MASKED, decay, float_at, lower_half, place_of

_RUNS, _RUN = tl.constexpr(512), tl.constexpr(16)
# A pivot is aimed this many tokens above the cutoff, which puts the cutoff mid-window.
_LEAD = tl.constexpr(320.0)


@triton.jit
def _measures(row: Row, values: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    return tl.full([], 1.0, tl.float32) if BY_COUNT else decay(values - row.peak, row.factor)


@triton.jit
def _within(row: Row, window: Window, cutoff: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    """Return the measure of the window's own tokens, from `cutoff` up to the pivot."""
    return tl.sum(
        tl.where(window.first >= cutoff, _measures(row, window.first, BY_COUNT), 0.0)
        + tl.where(window.second >= cutoff, _measures(row, window.second, BY_COUNT), 0.0)
        + tl.where(window.third >= cutoff, _measures(row, window.third, BY_COUNT), 0.0)
    )


@triton.jit
def _span(row: Row, window: Window, BY_COUNT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the window's floor, the measure from its pivot up, and the measure above its floor."""
    floor = tl.max(window.fourth)
    above = tl.sum(window.counts if BY_COUNT else window.masses)
    return floor, above, above + _within(row, window, float_at(place_of(floor) + 1), BY_COUNT)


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
    """Return a pivot above `low` and at most `high`, or `high` itself if the two have met.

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
            lower, upper = place_of(low), place_of(high)
            while lower < upper:
                middle = lower_half(lower + 1, upper)
                share = tl.sum(tl.where(sample >= float_at(middle), measures, 0.0)) / sampled
                enough = share * total + _measures(row, float_at(middle), BY_COUNT) * _LEAD >= need
                lower, upper = tl.where(enough, middle, lower), tl.where(enough, upper, middle - 1)
            pivot = tl.minimum(float_at(lower + 1), high)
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
    """Return the cutoff for `goal`, and a window around it. Tokens from `low` up measure `total`.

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

    lower = tl.maximum(place_of(floor) + 1, place_of(low))
    upper = place_of(tl.minimum(window.pivot, row.peak))
    while lower < upper:
        middle = lower_half(lower + 1, upper)
        enough = above + _within(row, window, float_at(middle), BY_COUNT) >= goal
        lower, upper = tl.where(enough, middle, lower), tl.where(enough, upper, middle - 1)
    return float_at(lower), window
