"""The Triton kernels of `gated_delta`."""

import triton
import triton.language as tl

_CHUNK, _DOUBLINGS = tl.constexpr(16), tl.constexpr(4)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["history"])
def convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Convolve each token with its ancestors in `history` [WIDTH, count], and apply SiLU."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < CHANNELS, 0.0)
    for tap in tl.static_range(WIDTH):
        source = tl.load(history + tap * count + row, row < count, -1).to(tl.int64)[:, None]
        values = tl.load(x + source * x_stride + column, (source >= 0) & (column < CHANNELS), 0.0)
        total += values.to(tl.float32) * tl.load(weight + column * WIDTH + tap, column < CHANNELS)
    cells = out + row.to(tl.int64)[:, None] * CHANNELS + column
    tl.store(cells, total * tl.sigmoid(total), (row < count)[:, None] & (column < CHANNELS))


@triton.jit
def _unit_rows(cells: tl.tensor, mask: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    rows = tl.load(cells, mask, 0.0)
    wide = rows.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide, 1) + epsilon)[:, None]).to(rows.dtype)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Invert the identity plus the part of `lower` below its diagonal, in ever larger blocks."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    found = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -lower, 0.0))
    for power in tl.static_range(1, _DOUBLINGS):
        corners = tl.where((i > j) & ((i ^ j) >> power == 1), lower, 0.0)
        found -= tl.dot(tl.dot(found, corners), found)
    return found


@triton.jit(
    do_not_specialize=["first", "a_stride", "b_stride"],
    do_not_specialize_on_alignment=["a", "b", "log_rate", "time_bias", "rows", "jobs"],
)
def recur(
    x: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    log_rate: tl.tensor,
    time_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    jobs: tl.tensor,
    first: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    epsilon: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Run one job of a `Tree` for `VALUES` rows of one head's state [V, K], a chunk at a time.

    The state stays in registers, and goes to memory only at a fork that saves it. So a short
    sequence moves no more than its own tokens. Tokens are the columns of each product with it.
    """
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    program = tl.program_id(0)
    job, head = jobs + (first + program // (HEADS * PARTS)) * 5, program // PARTS % HEADS
    stop, own, source = tl.load(job + 1), tl.load(job + 2), tl.load(job + 3).to(tl.int64)
    value, key = program % PARTS * VALUES + tl.arange(0, VALUES), tl.arange(0, PADDED)[None, :]
    cells, held = states + (head * V + value[:, None]) * K + key, (value < V)[:, None] & (key < K)
    state = tl.load(cells + source * (HEADS * V * K), held & (source >= 0), 0.0)
    rate, shift = -tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(time_bias + head)
    step, key_head = tl.arange(0, _CHUNK), head // (HEADS // KEY_HEADS)

    for start in range(tl.load(job), stop, _CHUNK):
        real = start + step < stop
        row = tl.load(rows + start + step, real, 0).to(tl.int64)
        channels, is_key = x + row[:, None] * CHANNELS, real[:, None] & (key < K)
        q = _unit_rows(channels + key_head * K + key, is_key, epsilon)
        k = _unit_rows(channels + (KEY_HEADS + key_head) * K + key, is_key, epsilon)
        is_value = real[:, None] & (value < V)[None, :]
        v = tl.load(channels + 2 * KEY_HEADS * K + head * V + value[None, :], is_value, 0.0)
        time = tl.load(a + row * a_stride + head).to(tl.float32) + shift
        time = tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
        gate = tl.where(real, rate * time, 0.0)
        beta = tl.where(real, tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32)), 0.0)
        total, whole = tl.cumsum(gate, 0), tl.sum(gate)
        gaps = tl.where(step[:, None] >= step[None, :], total[:, None] - total[None, :], -1e30)
        decay, kept, narrow = tl.exp(gaps), tl.exp(total)[None, :], state.to(k.dtype)

        lacking = (v.T - tl.dot(narrow, k.T) * kept) * beta[None, :]
        undo = _inverse(tl.dot(k, k.T) * decay * beta[:, None])
        writes = tl.dot(lacking.to(k.dtype), undo.to(k.dtype).T).to(k.dtype)
        reads = (tl.dot(q, k.T) * decay).to(k.dtype)
        found = tl.dot(writes, reads.T, tl.dot(narrow, q.T) * kept) * K**-0.5
        places = out + (row[:, None] * HEADS + head) * V + value[None, :]
        tl.store(places, found.T, is_value & (row >= own)[:, None])
        faded = (k * tl.exp(whole - total)[:, None]).to(k.dtype)
        state = tl.dot(writes, faded, state * tl.exp(whole))

    target = tl.load(job + 4).to(tl.int64)
    tl.store(cells + target * (HEADS * V * K), state, held & (target >= 0))
