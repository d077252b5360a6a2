"""Attention for packs of short sequences (`attend`), and for block diffusion (`attend_cached`).

A pack's mask is one span for each key: the queries that see it. So a tree of sequences, written
depth first, needs no page table, and a tile of the matmul is full however short they are.
In block diffusion the lengths stay on the device, so the host need not know them.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.layers.attention import reference
from sglang_ext.srt.layers.attention.reference import Form
from sglang_ext.srt.layers.device import ceil_div, has_kernels, power_of_two, to_device

_BLOCK = 64
_PROGRAMS, _MOST_PARTS = 256, 16


class SpanMask:
    """Queries from `spans[0, j]` up to `spans[1, j]` see key j, whose position is `spans[2, j]`.

    The last keys are the queries' own. Every query must see some key.
    """

    def __init__(self, spans: np.ndarray, queries: int, device: torch.device) -> None:
        self.spans, self.queries, self.device = spans.astype(np.int32), queries, device
        self._tiles: dict[tuple[int, int | None], tuple[Tensor, ...]] = {}

    def tiles(self, size: int, window: int | None) -> tuple[Tensor, ...]:
        """The spans, and as a sparse matrix, the blocks of keys that each block of queries sees."""
        if (size, window) not in self._tiles:
            begins, ends, depths = self.spans
            firsts, tops = (np.arange(0, n, size) for n in (len(begins), self.queries))
            low, high = np.minimum.reduceat(begins, firsts), np.maximum.reduceat(ends, firsts)
            seen = (low < tops[:, None] + size) & (high > tops[:, None])
            if window is not None:
                oldest = np.minimum.reduceat(depths[-self.queries :], tops) - window
                seen &= np.maximum.reduceat(depths, firsts) >= oldest[:, None]
            parts = *self.spans, np.r_[0, seen.sum(1).cumsum()], seen.nonzero()[1]
            joined = to_device(np.concatenate(parts, dtype=np.int32), self.device)
            self._tiles[size, window] = joined.split([len(part) for part in parts])
        return self._tiles[size, window]

    @cached_property
    def blocks(self) -> list[reference.Block]:
        return reference.blocks(self.spans, self.queries, self.device)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: SpanMask, form: Form) -> Tensor:
    """Return the attention of `q` [N, heads, D] over `k` and `v` [M, KV heads, D], with no sync."""
    if not has_kernels(q.device) or q.dtype == torch.float32:
        return reference.attend(q, k, v, mask.blocks, form)
    from sglang_ext.srt.layers.attention.kernels import attend_spans

    rows, heads, width = q.shape
    q, k, v = (x if x.stride()[1:] == (width, 1) else x.contiguous() for x in (q, k, v))
    out, padded = q.new_empty(q.shape), power_of_two(width, 16)
    block = _BLOCK if padded <= 256 else _BLOCK // 2
    attend_spans[(ceil_div(rows, block) * heads,)](
        q, k, v, out, *mask.tiles(block, form.window), rows, len(k), q.stride(0), k.stride(0),
        v.stride(0), *form, HEADS=heads, GROUP=heads // k.shape[1], WIDTH=width, PADDED=padded,
        BLOCK=block, num_warps=4 if padded <= 128 else 8, num_stages=2 if padded <= 128 else 1,
    )  # fmt: skip
    return out


def warm_up(
    heads: int, kv_heads: int, width: int, form: Form, dtype: torch.dtype, device: torch.device
) -> None:
    q, k = (torch.zeros(2, count, width, dtype=dtype, device=device) for count in (heads, kv_heads))
    attend(q, k, k, SpanMask(np.array([[0, 1], [2, 2], [0, 1]]), 2, device), form)


def attend_cached(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    invariant: bool = False,
) -> Tensor:
    """Return the attention of `q` [R, L, heads, D] over `keys` and `values` [cells, KV heads, D].

    All queries of row r see the cells `table[slots[r], :lengths[r]]`, and there is at least one.
    With few rows, several programs share a row's keys, unless the rounding must be `invariant`.
    """
    if not has_kernels(q.device):
        return reference.attend_cached(q, keys, values, table, slots, lengths, scale)
    from sglang_ext.srt.layers.attention.kernels import attend_cells, join_parts

    (rows, block, heads, width), kv_heads = q.shape, keys.shape[1]
    q = q if q.stride()[2:] == (width, 1) and q.stride(0) == block * q.stride(1) else q.contiguous()
    queries, padded = block * heads // kv_heads, power_of_two(width, 16)
    tile = min(64 if q.element_size() == 2 else 16, power_of_two(queries, 16))
    programs = rows * kv_heads * ceil_div(queries, tile)
    parts = 1 if invariant else min(_MOST_PARTS, max(1, _PROGRAMS // programs))
    out = q.new_empty(q.shape)
    partial = q.new_empty(parts * (parts > 1), rows * block * heads, width + 1, dtype=torch.float32)
    attend_cells[programs, parts](
        q, keys, values, out, partial, table, slots, lengths, q.stride(1), keys.stride(0),
        values.stride(0), table.stride(0), rows * block * heads, scale, BLOCK=block, HEADS=heads,
        KV_HEADS=kv_heads, WIDTH=width, PADDED=padded, TILE=tile, KEYS=_BLOCK, WHOLE=parts == 1,
        num_warps=4, num_stages=3 if padded * q.element_size() <= 256 else 1,
    )  # fmt: skip
    if parts > 1:
        join_parts[(rows * block * heads,)](partial, out, parts, width, padded, _MOST_PARTS)
    return out
