"""The Triton kernels that lay out a pass from the requests' progress, and then advance it."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking import settings as setting

_STORED, _BLOCK, _END, _STEP, _MASKS, _TAKEN = map(
    tl.constexpr, (column.STORED, column.BLOCK, column.END, column.STEP, column.MASKS, column.TAKEN)
)
_HEAD, _TOKEN, _LOGPROB, _FIXED_AT, _PLACE_WORDS = map(
    tl.constexpr, (column.HEAD, column.TOKEN, column.LOGPROB, column.FIXED_AT, column.PLACE_WORDS)
)
_UNKNOWN, _WORDS = tl.constexpr(column.UNKNOWN), tl.constexpr(setting.WORDS)


@triton.jit(do_not_specialize=["requests", "stride", "mask_id"])
def lay_out_rows(
    progress: tl.tensor,
    tokens: tl.tensor,
    settings: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    steps: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    masked: tl.tensor,
    row_settings: tl.tensor,
    requests: tl.tensor,
    stride: tl.tensor,
    mask_id: tl.tensor,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Fill one of `progress.Rows`. Each program shares out all rows, to find its own request."""
    WIDTH: tl.constexpr = _HEAD + BLOCK * _PLACE_WORDS
    row, each = tl.program_id(0), tl.arange(0, SLOTS)
    stored = tl.load(progress + each * WIDTH + _STORED, each < requests, 0)
    block = tl.load(progress + each * WIDTH + _BLOCK, each < requests, 0)
    first = (block < tl.load(progress + each * WIDTH + _END, each < requests, 0)).to(tl.int32)
    more = (block - stored) * first
    spare = tl.num_programs(0) - tl.sum(first) - tl.cumsum(more, 0) + more
    given = first + tl.minimum(tl.maximum(spare, 0), more)
    offset = row - tl.cumsum(given, 0) + given
    mine = (offset >= 0) & (offset < given)
    slot, index = tl.sum(tl.where(mine, each, 0)), tl.sum(tl.where(mine, stored + offset, 0))

    tl.store(slots + row, slot)
    tl.store(lengths + row, (index + 1) * BLOCK)
    tl.store(steps + row, tl.load(progress + slot * WIDTH + _STEP))
    word = tl.arange(0, _WORDS)
    tl.store(row_settings + row * _WORDS + word, tl.load(settings + slot * _WORDS + word))
    place = tl.arange(0, PLACES)
    source, out = slot.to(tl.int64) * stride + index * BLOCK + place, row * BLOCK + place
    token = tl.load(tokens + source, place < BLOCK)
    tl.store(input_ids + out, tl.where(token == _UNKNOWN, mask_id, token), place < BLOCK)
    tl.store(positions + out, index * BLOCK + place, place < BLOCK)
    tl.store(cells + out, tl.load(table + source, place < BLOCK), place < BLOCK)
    tl.store(masked + out, token == _UNKNOWN, place < BLOCK)


# One warp, so that no thread writes a counter before another has read it.
@triton.heuristics({"num_warps": lambda _: 1})
@triton.jit(do_not_specialize=["stride"])
def advance_rows(
    progress: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    masked: tl.tensor,
    records: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Update a request's progress from one row. It may store many rows, and denoises only one."""
    row, place = tl.program_id(0), tl.arange(0, PLACES)
    slot, length = tl.load(slots + row), tl.load(lengths + row).to(tl.int32)
    state = progress + slot * (_HEAD + BLOCK * _PLACE_WORDS)
    masks = tl.sum(tl.load(masked + row * BLOCK + place, place < BLOCK, 0).to(tl.int32))
    if masks == 0:
        tl.atomic_max(state + _STORED, length // BLOCK)
    else:
        record = records + (row * BLOCK + place) * 2
        token = tl.load(record, place < BLOCK, -1)
        step, taken = tl.load(state + _STEP) + 1, tl.load(state + _TAKEN) + 1
        left = masks - tl.sum((token >= 0).to(tl.int32))
        words = state + _HEAD + place * _PLACE_WORDS
        tl.store(tokens + slot * stride + length - BLOCK + place, token, token >= 0)
        tl.store(words + _TOKEN, token, token >= 0)
        tl.store(words + _LOGPROB, tl.load(record + 1, token >= 0), token >= 0)
        tl.store(words + _FIXED_AT, taken, token >= 0)
        tl.store(state + _BLOCK, length // BLOCK - (left > 0).to(tl.int32))
        tl.store(state + _STEP, tl.where(left > 0, step, 0))
        tl.store(state + _MASKS, tl.where(left > 0, left, BLOCK))
        tl.store(state + _TAKEN, taken)
