"""The PyTorch twins of `progress_kernels.py`."""

import torch
from torch import Tensor

from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.progress import UNKNOWN, Rows, shared_rows, wanted_rows


def lay_out(
    progress: Tensor,
    tokens: Tensor,
    settings: Tensor,
    table: Tensor,
    count: int,
    block: int,
    mask_id: int,
) -> Rows:
    """The `count` rows of the next pass. `table` holds each slot's cells in the KV pool."""
    given, row = shared_rows(wanted_rows(progress), count), torch.arange(count, device=table.device)
    ends = given.cumsum(0)
    slots = torch.searchsorted(ends, row, right=True) % len(progress)
    index = (row + (progress[:, column.STORED] + given - ends)[slots]) * (slots != column.PADDING)
    positions = index[:, None] * block + torch.arange(block, device=table.device)
    ids, cells = (each[slots[:, None], positions].long() for each in (tokens, table))
    masked = ids == UNKNOWN
    return Rows(
        slots, (index + 1) * block, progress[slots, column.STEP].long(),
        ids.masked_fill(masked, mask_id), positions, cells, masked, settings[slots],
    )  # fmt: skip


def advance(progress: Tensor, tokens: Tensor, rows: Rows, records: Tensor) -> None:
    """Take in a pass, and the `records` [R, L, 2] of what its step fixed."""
    block, denoised, fixed = rows.masked.shape[1], rows.masked.any(1), records[..., 0] >= 0
    stored = rows.lengths // block - denoised.long()
    progress[:, column.STORED].scatter_reduce_(0, rows.slots, stored.int(), "amax")
    tokens[rows.slots[:, None], rows.positions] = records[..., 0].where(
        fixed, tokens[rows.slots[:, None], rows.positions]
    )
    slots = rows.slots.where(denoised, column.PADDING)
    state, left = progress[slots], (rows.masked & ~fixed).sum(1)
    state[:, column.BLOCK] += denoised & (left == 0)
    state[:, column.STEP] = (rows.steps + 1) * (left > 0)
    state[:, column.MASKS] = left.where(left > 0, block)
    state[:, column.TAKEN] += denoised
    places = state[:, column.HEAD :].unflatten(1, (block, column.PLACE_WORDS))
    words = torch.cat([records, state[:, column.TAKEN, None, None].expand(-1, block, 1)], 2)
    places.copy_(words.where(fixed[..., None], places))
    progress[slots] = state
