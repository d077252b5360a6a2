"""The Triton kernel of the head's backward pass."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.logprobs.head.tile_kernels import (
    activate,
    log2_probs,
    place_in_band,
    store_in_parts,
    through_softcap,
    tile_dots,
)
from sglang_ext.srt.layers.softmax_kernels import LN_2


@triton.jit(do_not_specialize=["rows", "vocab"])
def dense_gradients(
    hidden: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    terms: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    out_stride: tl.tensor,
    PROGRAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BAND: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fill `out` [N, whole tiles] with p * (alpha + beta * log p), from the head's matmul.

    `terms` [5, N] are a row's peak, factor, log-sum, alpha and beta. Each program takes tile after
    tile, and loads the next while it stores one.
    """
    tiles = tl.cdiv(vocab, BLOCK_N)
    jobs = tl.cdiv(rows, BLOCK_M) * tiles
    for job in tl.range(tl.program_id(0), jobs, PROGRAMS, flatten=True):
        first_row, tile = place_in_band(job, rows, tiles, BAND, BLOCK_M)
        first = tile * BLOCK_N
        dots = tile_dots(
            hidden, weight, rows, vocab, first_row, first,
            WIDTH, TERMS, TMA, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        row = first_row + tl.arange(0, BLOCK_M)
        own = terms + tl.minimum(row, rows - 1)
        logits = activate(dots, first + tl.arange(0, BLOCK_N), vocab, bias, scale, softcap)
        logs = log2_probs(logits, own, rows)
        alpha, beta = tl.load(own + 3 * rows)[:, None], tl.load(own + 4 * rows)[:, None]
        probs = tl.exp2(logs)
        gradients = probs * alpha + (probs * logs) * (beta * LN_2)
        gradients = through_softcap(gradients, logits, scale, softcap)
        starts = out + row.to(tl.int64) * out_stride + first
        store_in_parts(starts, gradients.to(out.dtype.element_ty), row < rows)
