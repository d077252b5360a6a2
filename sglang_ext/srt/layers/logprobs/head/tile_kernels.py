"""Triton pieces of a sweep over a head's logits, a tile at a time.

A hidden row is the sum of its TERMS parts, each WIDTH wide, so the weight's columns wrap around.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.softmax_kernels import FLOOR, LOG2_E, MASKED


@triton.jit
def activate(
    dots: tl.tensor,
    ids: tl.tensor,
    vocab: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
) -> tl.tensor:
    """Return the logits, with bias and softcap. Without a softcap the row's factor scales."""
    if bias is not None:
        offsets = tl.load(bias + ids, (ids >= 0) & (ids < vocab), 0.0).to(tl.float32)
        dots += tl.maximum(offsets, MASKED)
    if softcap is not None:
        dots = softcap - 2 * softcap / (tl.exp(dots * (2 * scale / softcap)) + 1)
    return dots


@triton.jit
def through_softcap(
    gradients: tl.tensor, logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor | None
) -> tl.tensor:
    """Return the gradients of the dots, given the gradients of the logits."""
    if softcap is not None:
        gradients *= scale - logits * logits * (scale / (softcap * softcap))
    return gradients


@triton.jit
def log2_probs(logits: tl.tensor, terms: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Return finite logprobs in bits. `terms` points at each row's peak, factor and log-sum."""
    peak, factor, log_sum = tl.load(terms), tl.load(terms + stride), tl.load(terms + 2 * stride)
    logs = (logits - peak[:, None]) * (factor * LOG2_E)[:, None] - (log_sum * LOG2_E)[:, None]
    return tl.maximum(logs, FLOOR)


@triton.jit
def first_zero(gaps: tl.tensor) -> tl.tensor:
    """Return the first column where a row of non-positive `gaps` is 0, in one instruction each.

    As unsigned bits, every other gap is above 2**31, so the least `bits + column` is the answer.
    Tensor cores deal columns out in pairs, to four threads in turn; split that way, a thread's
    column numbers are constants and take no registers.
    """
    eights: tl.constexpr = gaps.shape[1] // 8
    bits = gaps.to(tl.uint32, bitcast=True).reshape(gaps.shape[0], eights, 4, 2)
    within = 8 * tl.arange(0, eights)[None, :, None, None] + tl.arange(0, 2)[None, None, None, :]
    thread = 2 * tl.arange(0, 4)[None, :]
    keys = tl.min(tl.min(bits + within.to(tl.uint32), 1), 2) + thread.to(tl.uint32)
    return (tl.min(keys, 1) % gaps.shape[1]).to(tl.int32)


@triton.jit
def _block(
    matrix: tl.tensor,
    height: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return a block, by plain loads. Rows past the end repeat the last, and nothing keeps them."""
    row = tl.minimum(top + tl.arange(0, ROWS), height - 1).to(tl.int64)
    column = left + tl.arange(0, COLUMNS)[None, :]
    return tl.load(matrix + row[:, None] * WIDTH + column, column < WIDTH, 0.0)


@triton.jit
def tile_dots(
    hidden: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    first_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return a tile of `hidden @ weight.T`. The two are descriptors with TMA, else pointers."""
    dots = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(tl.cdiv(TERMS * WIDTH, BLOCK_K)):
        wrapped = step if TERMS == 1 else step % (WIDTH // BLOCK_K)
        if TMA:
            a = hidden.load([first_row, step * BLOCK_K])
            b = weight.load([first, wrapped * BLOCK_K])
        else:
            a = _block(hidden, rows, first_row, step * BLOCK_K, TERMS * WIDTH, BLOCK_M, BLOCK_K)
            b = _block(weight, vocab, first, wrapped * BLOCK_K, WIDTH, BLOCK_N, BLOCK_K)
        dots = tl.dot(a, b.T, dots)
    return dots


@triton.jit
def place_in_band(
    job: tl.tensor, rows: tl.tensor, per_block: tl.tensor, BAND: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a job's first row, and its number among the `per_block` jobs of that block of rows.

    Jobs that run together cover a BAND of row blocks, so both operands come from L2.
    """
    band, within = job // (BAND * per_block), job % (BAND * per_block)
    height = tl.minimum(BAND, tl.cdiv(rows, BLOCK_M) - band * BAND)
    return (band * BAND + within % height) * BLOCK_M, within // height


@triton.jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and the right columns. No value leaves its thread."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def store_in_parts(starts: tl.tensor, tile: tl.tensor, inside: tl.tensor) -> None:
    """Store a tile 64 columns at a time: the matmul leaves no more room in shared memory."""
    half: tl.constexpr = tile.shape[1] // 2
    if half < 64:
        tl.store(starts[:, None] + tl.arange(0, 2 * half)[None, :], tile, inside[:, None])
    else:
        left, right = halves(tile)
        store_in_parts(starts, left, inside)
        store_in_parts(starts + half, right, inside)
