"""The Triton kernel of attention under a `SpanMask`."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.softmax_kernels import decay


@triton.jit
def _rows(
    matrix: tl.tensor,
    row: tl.tensor,
    height: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    cells = matrix + row.to(tl.int64)[:, None] * stride + column
    return tl.load(cells, (row < height)[:, None] & (column < WIDTH), 0.0)


@triton.jit(
    do_not_specialize=["queries", "keys"],
    do_not_specialize_on_alignment=["begins", "ends", "bounds", "blocks"],
)
def attend_spans(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    bounds: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head of one block of queries, with an online softmax over the key `blocks` that it sees.

    Those are listed from `bounds[block]` on. Among short sequences there are one or two.
    """
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row = block * BLOCK + tl.arange(0, BLOCK)
    asking = _rows(q + head * WIDTH, row, queries, q_stride, WIDTH, PADDED)
    k, v = k + head // GROUP * WIDTH, v + head // GROUP * WIDTH
    peak = tl.full([BLOCK], -1e30, tl.float32)  # finite, since a row may see nothing in a block
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, PADDED], tl.float32)
    for entry in range(tl.load(bounds + block), tl.load(bounds + block + 1)):
        key = tl.load(blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        begin, end = tl.load(begins + key, key < keys, 0), tl.load(ends + key, key < keys, 0)
        scores = tl.dot(asking, _rows(k, key, keys, k_stride, WIDTH, PADDED).T)
        seen = (begin[None, :] <= row[:, None]) & (row[:, None] < end[None, :])
        scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = decay(scores - new_peak[:, None], scale), decay(peak - new_peak, scale)
        values = _rows(v, key, keys, v_stride, WIDTH, PADDED)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)

    column = tl.arange(0, PADDED)[None, :]
    cells = out + (row.to(tl.int64)[:, None] * HEADS + head) * WIDTH + column
    mixed /= tl.maximum(total, 1.0)[:, None]
    tl.store(cells, mixed, (row < queries)[:, None] & (column < WIDTH))
