"""The Triton kernels of `attend` and `attend_cached`."""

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
    do_not_specialize=["queries", "keys", "window"],
    do_not_specialize_on_alignment=["begins", "ends", "depths", "bounds", "blocks", "sinks"],
)
def attend_spans(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    begins: tl.tensor,
    ends: tl.tensor,
    depths: tl.tensor,
    bounds: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Attend for one head of one block of queries, with an online softmax over its key blocks.

    `blocks` lists them from `bounds[block]` on. Among short sequences there are one or two.
    `window`, `softcap` and `sinks` are those of a `Form`, and cost nothing where they are None.
    """
    block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    row = block * BLOCK + tl.arange(0, BLOCK)
    q_tile = _rows(q + head * WIDTH, row, queries, q_stride, WIDTH, PADDED)
    k, v = k + head // GROUP * WIDTH, v + head // GROUP * WIDTH
    peak = tl.full([BLOCK], -1e30, tl.float32)  # finite, since a row may see nothing in a block
    total = tl.zeros([BLOCK], tl.float32)
    mixed = tl.zeros([BLOCK, PADDED], tl.float32)
    if sinks is not None:
        peak, total = total + tl.load(sinks + head).to(tl.float32) / scale, total + 1
    if window is not None:
        oldest = tl.load(depths + keys - queries + row, row < queries, 0) - window
    for entry in range(tl.load(bounds + block), tl.load(bounds + block + 1)):
        key = tl.load(blocks + entry) * BLOCK + tl.arange(0, BLOCK)
        begin, end = tl.load(begins + key, key < keys, 0), tl.load(ends + key, key < keys, 0)
        scores = tl.dot(q_tile, _rows(k, key, keys, k_stride, WIDTH, PADDED).T)
        seen = (begin[None, :] <= row[:, None]) & (row[:, None] < end[None, :])
        if window is not None:
            seen &= oldest[:, None] <= tl.load(depths + key, key < keys, 0)[None, :]
        if softcap is not None:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap / scale)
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


@triton.jit(
    do_not_specialize=["table_stride", "outputs"],
    do_not_specialize_on_alignment=["partial", "table", "slots", "lengths"],
)
def attend_cells(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    q_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    table_stride: tl.tensor,
    outputs: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Attend for one KV head of one row, over one part of its keys.

    A tile holds the block's queries of all heads that share that KV head, so a short block reads
    its keys once. Unless the part is the `WHOLE`, it leaves its result and its log-sum-exp in
    `partial` [parts, outputs, WIDTH + 1].
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (BLOCK * GROUP + TILE - 1) // TILE
    program, part = tl.program_id(0), tl.program_id(1)
    row, kv_head = program // (TILES * KV_HEADS), program // TILES % KV_HEADS
    query, column = program % TILES * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    token, head = row.to(tl.int64) * BLOCK + query // GROUP, kv_head * GROUP + query % GROUP
    real = (query < BLOCK * GROUP)[:, None] & (column < WIDTH)
    q_tile = tl.load(q + (token * q_stride + head * WIDTH)[:, None] + column, real, 0.0)

    length = tl.load(lengths + row).to(tl.int32)
    share = tl.cdiv(length, tl.num_programs(1) * KEYS) * KEYS
    stop = tl.minimum(length, part * share + share)
    table += tl.load(slots + row).to(tl.int64) * table_stride
    keys, values = keys + kv_head * WIDTH, values + kv_head * WIDTH
    peak = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, PADDED], tl.float32)
    for start in range(part * share, stop, KEYS):
        position = start + tl.arange(0, KEYS)
        cell = tl.load(table + position, position < stop, 0).to(tl.int64)[:, None]
        held = (position < stop)[:, None] & (column < WIDTH)
        key = tl.load(keys + cell * key_stride + column, held, 0.0).to(q_tile.dtype)
        value = tl.load(values + cell * value_stride + column, held, 0.0).to(q_tile.dtype)
        scores = tl.dot(q_tile, key.T, input_precision="ieee")
        scores = tl.where((position < stop)[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = decay(scores - new_peak[:, None], scale), decay(peak - new_peak, scale)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], "ieee")
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)  # a part may have no keys
    mixed, output = mixed / total[:, None], token * HEADS + head
    if WHOLE:
        tl.store(out + output[:, None] * WIDTH + column, mixed, real)
    else:
        partial += (part * outputs + output) * (WIDTH + 1)
        tl.store(partial[:, None] + column, mixed, real)
        tl.store(partial + WIDTH, peak * scale + tl.log(total), query < BLOCK * GROUP)


@triton.jit(do_not_specialize=["parts"], do_not_specialize_on_alignment=["partial"])
def join_parts(
    partial: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Add up the parts of one head of one token, weighed by their log-sum-exps."""
    output, part, column = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED)
    partial += (part * tl.num_programs(0) + output) * (WIDTH + 1)
    sums = tl.load(partial + WIDTH, part < parts, -float("inf"))
    weights = tl.exp(sums - tl.max(sums))
    each = tl.load(partial[:, None] + column, (part < parts)[:, None] & (column < WIDTH), 0.0)
    mixed = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + output * WIDTH + column, mixed, column < WIDTH)
