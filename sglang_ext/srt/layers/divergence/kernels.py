"""Triton kernels of the divergence: both heads' matmuls in one sweep, with no logits stored.

Registers hold one and a half tiles of 128 x 256. So the teacher, whose width is usually the larger,
gets a whole tile, and the student meets it in PARTS, one after the other.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.logprobs.head.tile_kernels import (
    activate,
    first_zero,
    halves,
    log2_probs,
    place_in_band,
    store_in_parts,
    through_softcap,
    tile_dots,
)
from sglang_ext.srt.layers.softmax_kernels import FLOOR, LN_2, LOG2_E, MASKED


@triton.jit
def _parts(tile: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    if PARTS == 1:
        parts = (tile,)
    else:
        left, right = halves(tile)
        parts = _parts(left, PARTS // 2) + _parts(right, PARTS // 2)
    return parts


@triton.jit
def _below_peak(
    logits: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    factor: tl.tensor,
    peak: tl.tensor,
    argmax: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Return the gaps of the logits and of the old peak, in bits, the new peak, and its id."""
    known = tl.arange(0, logits.shape[1]) < vocab - first
    logits = tl.where(known[None, :], logits, MASKED)
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    gaps = logits - new_peak[:, None]
    argmax = tl.where(new_peak > peak, first + first_zero(gaps), argmax)
    drop = tl.maximum((peak - new_peak) * factor, FLOOR)
    return tl.maximum(gaps * factor[:, None], FLOOR), drop, new_peak, argmax


@triton.jit
def _add(
    total: tl.tensor,
    cross: tl.tensor,
    gaps: tl.tensor,
    apart: tl.tensor,
    drop: tl.tensor,
    drops_apart: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return sum(e) and sum(e * apart) after one more step of the online softmax."""
    shrink, weights = tl.exp2(drop), tl.exp2(gaps)
    total *= shrink
    cross = shrink * cross + total * drops_apart + tl.sum(weights * apart, 1)
    return total + tl.sum(weights, 1), cross


@triton.jit(do_not_specialize=["rows", "vocab", "splits"])
def sweep_both(
    hidden: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    t_hidden: tl.tensor_descriptor | tl.tensor,
    t_weight: tl.tensor_descriptor | tl.tensor,
    t_bias: tl.tensor | None,
    t_scale: tl.tensor,
    t_softcap: tl.tensor | None,
    factors: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    T_WIDTH: tl.constexpr,
    T_TERMS: tl.constexpr,
    PARTS: tl.constexpr,
    BAND: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fill `sums` [splits, 4, 2, N] (see `fused.py`) for a block of rows. `factors` is [2, N]."""
    PART: tl.constexpr = BLOCK_N // PARTS
    first_row, split = place_in_band(tl.program_id(0), rows, splits, BAND, BLOCK_M)
    row = first_row + tl.arange(0, BLOCK_M)
    factor = tl.load(factors + row, row < rows, 1.0) * LOG2_E
    t_factor = tl.load(factors + rows + row, row < rows, 1.0) * LOG2_E
    peak, t_peak = tl.full([BLOCK_M], MASKED, tl.float32), tl.full([BLOCK_M], MASKED, tl.float32)
    total, t_total = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    cross, t_cross = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    argmax, t_argmax = tl.zeros([BLOCK_M], tl.int32), tl.zeros([BLOCK_M], tl.int32)

    tiles = tl.cdiv(vocab, BLOCK_N)
    for tile in range(split * tiles // splits, (split + 1) * tiles // splits):
        t_dots = tile_dots(
            t_hidden, t_weight, rows, vocab, first_row, tile * BLOCK_N,
            T_WIDTH, T_TERMS, TMA, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        t_parts = _parts(t_dots, PARTS)
        for part in tl.static_range(PARTS):
            first = tile * BLOCK_N + part * PART
            dots = tile_dots(
                hidden, weight, rows, vocab, first_row, first,
                WIDTH, TERMS, TMA, BLOCK_M, PART, BLOCK_K,
            )  # fmt: skip
            ids = first + tl.arange(0, PART)
            logits = activate(dots, ids, vocab, bias, scale, softcap)
            gaps, drop, peak, argmax = _below_peak(logits, first, vocab, factor, peak, argmax)
            logits = activate(t_parts[part], ids, vocab, t_bias, t_scale, t_softcap)
            t_gaps, t_drop, t_peak, t_argmax = _below_peak(
                logits, first, vocab, t_factor, t_peak, t_argmax
            )
            apart, drops_apart = gaps - t_gaps, drop - t_drop
            total, cross = _add(total, cross, gaps, apart, drop, drops_apart)
            t_total, t_cross = _add(t_total, t_cross, t_gaps, apart, t_drop, drops_apart)

    bits, t_bits = argmax.to(tl.float32, bitcast=True), t_argmax.to(tl.float32, bitcast=True)
    found = peak, t_peak, total, t_total, cross * LN_2, t_cross * -LN_2, bits, t_bits
    for line in tl.static_range(8):
        tl.store(sums + (split * 8 + line) * rows + row, found[line], row < rows)


@triton.jit(do_not_specialize=["rows", "vocab"])
def divergence_gradients(
    hidden: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    t_hidden: tl.tensor_descriptor | tl.tensor,
    t_weight: tl.tensor_descriptor | tl.tensor,
    t_bias: tl.tensor | None,
    t_scale: tl.tensor,
    t_softcap: tl.tensor | None,
    terms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    out_stride: tl.tensor,
    PROGRAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    T_WIDTH: tl.constexpr,
    T_TERMS: tl.constexpr,
    PARTS: tl.constexpr,
    BAND: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fill `out` [N, whole tiles] with q * (alpha + beta * log(q / p)) - gamma * p.

    The student's probabilities are q, and the teacher's p.
    `terms` [9, N] are the student's peak, factor and log-sum; the teacher's; alpha, beta, gamma.
    """
    PART: tl.constexpr = BLOCK_N // PARTS
    tiles = tl.cdiv(vocab, BLOCK_N)
    for job in range(tl.program_id(0), tl.cdiv(rows, BLOCK_M) * tiles, PROGRAMS):
        first_row, tile = place_in_band(job, rows, tiles, BAND, BLOCK_M)
        t_dots = tile_dots(
            t_hidden, t_weight, rows, vocab, first_row, tile * BLOCK_N,
            T_WIDTH, T_TERMS, TMA, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        t_parts = _parts(t_dots, PARTS)
        for part in tl.static_range(PARTS):
            first = tile * BLOCK_N + part * PART
            dots = tile_dots(
                hidden, weight, rows, vocab, first_row, first,
                WIDTH, TERMS, TMA, BLOCK_M, PART, BLOCK_K,
            )  # fmt: skip
            row, ids = first_row + tl.arange(0, BLOCK_M), first + tl.arange(0, PART)
            own = terms + tl.minimum(row, rows - 1)
            logits = activate(t_parts[part], ids, vocab, t_bias, t_scale, t_softcap)
            log_p = log2_probs(logits, own + 3 * rows, rows)
            logits = activate(dots, ids, vocab, bias, scale, softcap)
            log_q = log2_probs(logits, own, rows)
            alpha, beta = tl.load(own + 6 * rows)[:, None], tl.load(own + 7 * rows)[:, None]
            q, gamma = tl.exp2(log_q), tl.load(own + 8 * rows)[:, None]
            gradients = q * alpha + (q * (log_q - log_p)) * (beta * LN_2) - tl.exp2(log_p) * gamma
            gradients = through_softcap(gradients, logits, scale, softcap)
            starts = out + row.to(tl.int64) * out_stride + first
            store_in_parts(starts, gradients.to(out.dtype.element_ty), row < rows)
