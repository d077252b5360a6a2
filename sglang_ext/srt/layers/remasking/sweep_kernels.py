"""Triton passes over one row of logits, by one program.

Token i belongs to lane `i % LANES`, and each lane keeps its own sums and its four largest values
in registers. So a pass has no reduction, no store and no atomic, and its loads run ahead of it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sglang_ext.srt.layers.remasking import noise
from sglang_ext.srt.layers.softmax_kernels import MASKED, decay, ordered, rebase

LANES = tl.constexpr(noise.LANES)
_STAGES = tl.constexpr(5)


class Row(NamedTuple):
    """One row of logits, in which a token's weight is `exp((logit - peak) * factor)`."""

    logits: tl.tensor
    mask_id: tl.tensor
    peak: tl.tensor
    factor: tl.tensor


class Window(NamedTuple):
    """The result of a pass, per lane: sums from the pivot up, and the largest values below it.

    No value above the largest `fourth` is missing, so any cutoff between there and the pivot can
    be tried without another pass. That is some 700 tokens.
    """

    pivot: tl.tensor
    counts: tl.tensor
    masses: tl.tensor  # sum(weight)
    moments: tl.tensor  # sum(weight * (logit - peak))
    first: tl.tensor
    second: tl.tensor
    third: tl.tensor
    fourth: tl.tensor


@triton.jit
def read(logits: tl.tensor, ids: tl.tensor, mask_id: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Return finite float32 logits. The mask token and ids beyond the vocabulary are MASKED."""
    values = tl.load(logits + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    return ordered(tl.where(ids == mask_id, MASKED, values))


@triton.jit
def _read_whole(logits: tl.tensor, start: tl.tensor, mask_id: tl.tensor) -> tl.tensor:
    """Return what `read` does, for a tile that needs no bounds check."""
    lanes = tl.arange(0, LANES)
    values = ordered(tl.load(logits + start + lanes).to(tl.float32))
    if (mask_id - start).to(tl.uint32) < LANES:
        values = tl.where(lanes == mask_id - start, MASKED, values)
    return values


@triton.jit
def _empty(pivot: tl.tensor) -> Window:
    zeros, absent = tl.zeros([LANES], tl.float32), tl.full([LANES], MASKED, tl.float32)
    return Window(pivot, zeros, zeros, zeros, absent, absent, absent, absent)


@triton.jit
def _insert(
    window: Window, values: tl.tensor, counts: tl.tensor, masses: tl.tensor, moments: tl.tensor
) -> Window:
    """Return the window with new sums, and with `values` sorted into its largest."""
    first, values = tl.maximum(window.first, values), tl.minimum(window.first, values)
    second, values = tl.maximum(window.second, values), tl.minimum(window.second, values)
    third, values = tl.maximum(window.third, values), tl.minimum(window.third, values)
    fourth = tl.maximum(window.fourth, values)
    return Window(window.pivot, counts, masses, moments, first, second, third, fourth)


@triton.jit
def _first_pass_tile(
    window: Window, starts: tl.tensor, values: tl.tensor, start: tl.tensor, factor: tl.tensor
) -> tuple[Window, tl.tensor]:
    """Add a tile to each lane's online softmax. One of its two exponentials is always 1."""
    rises = values > window.first
    gap = -tl.abs(values - window.first)
    weight = decay(gap, factor)
    shrunk = window.masses * weight
    masses = tl.where(rises, shrunk + 1, window.masses + weight)
    moments = tl.where(rises, window.moments * weight + shrunk * gap, window.moments + weight * gap)
    return _insert(window, values, window.counts, masses, moments), tl.where(rises, start, starts)


@triton.jit
def first_pass(
    logits: tl.tensor, mask_id: tl.tensor, factor: tl.tensor, VOCAB: tl.constexpr
) -> tuple[Row, Window, tl.tensor, tl.tensor, tl.tensor]:
    """Return the row, its topmost window, each lane's mass and moment, and the argmax."""
    lanes, tail = tl.arange(0, LANES), VOCAB // LANES * LANES
    window, starts = _empty(tl.full([], float("inf"), tl.float32)), tl.zeros([LANES], tl.int32)
    for start in tl.range(0, tail, LANES, num_stages=_STAGES):
        values = _read_whole(logits, start, mask_id)
        window, starts = _first_pass_tile(window, starts, values, start, factor)
    values = read(logits, lanes + tail, mask_id, VOCAB)
    window, starts = _first_pass_tile(window, starts, values, tail, factor)

    peak = tl.max(window.first)
    masses, moments = rebase(window.masses, window.moments, window.first - peak, factor)
    argmax = tl.min(tl.where(window.first == peak, starts + lanes, VOCAB - 1))
    zeros = tl.zeros([LANES], tl.float32)
    window = Window(
        window.pivot, zeros, zeros, zeros, window.first, window.second, window.third, window.fourth
    )
    return Row(logits, mask_id, peak, factor), window, masses, moments, argmax


@triton.jit
def _sweep_tile(row: Row, window: Window, values: tl.tensor) -> Window:
    above = values >= window.pivot
    weights = tl.where(above, decay(values - row.peak, row.factor), 0.0)
    return _insert(
        window,
        tl.where(above, MASKED, values),
        window.counts + tl.where(above, 1.0, 0.0),
        window.masses + weights,
        window.moments + weights * (values - row.peak),
    )


@triton.jit
def sweep(row: Row, pivot: tl.tensor, VOCAB: tl.constexpr) -> Window:
    """Return the window below `pivot`, from one more pass over the row."""
    window, tail = _empty(pivot), VOCAB // LANES * LANES
    for start in tl.range(0, tail, LANES, num_stages=_STAGES):
        window = _sweep_tile(row, window, _read_whole(row.logits, start, row.mask_id))
    values = read(row.logits, tl.arange(0, LANES) + tail, row.mask_id, VOCAB)
    return _sweep_tile(row, window, values)


@triton.jit
def kept(row: Row, window: Window, cutoff: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each lane's mass and moment from `cutoff` up, which must lie within the window."""
    masses, moments = window.masses, window.moments
    largest = window.first, window.second, window.third
    for place in tl.static_range(3):
        gaps = largest[place] - row.peak
        weights = tl.where(largest[place] >= cutoff, decay(gaps, row.factor), 0.0)
        masses += weights
        moments += weights * gaps
    return masses, moments
