"""Attention for block diffusion: each block of queries over its own request's cached keys.

The lengths stay on the device and nothing is planned, so the host need not know them.
"""

import torch
from torch import Tensor

from sglang_ext.srt.layers.attention import reference
from sglang_ext.srt.layers.device import has_kernels

_KEYS = 64
_PROGRAMS, _MOST_PARTS = 256, 16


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
    """Of `q` [R, L, heads, D] over the pools `keys` and `values` [cells, KV heads, D].

    All queries of row r see the cells `table[slots[r], :lengths[r]]`, and there is at least one.
    With few rows, several programs share a row's keys, unless the rounding must be `invariant`.
    """
    if not has_kernels(q.device):
        return reference.attend_cached(q, keys, values, table, slots, lengths, scale)
    from sglang_ext.srt.layers.attention.cached_kernels import attend_cells, join_parts

    (rows, block, heads, width), kv_heads = q.shape, keys.shape[1]
    q = q if q.stride()[2:] == (width, 1) and q.stride(0) == block * q.stride(1) else q.contiguous()
    queries, padded = block * heads // kv_heads, _padded(width)
    tile = min(64 if q.element_size() == 2 else 16, _padded(queries))
    programs = rows * kv_heads * -(-queries // tile)
    parts = 1 if invariant else min(_MOST_PARTS, max(1, _PROGRAMS // programs))
    out = q.new_empty(q.shape)
    partial = q.new_empty(parts * (parts > 1), rows * block * heads, width + 1, dtype=torch.float32)
    attend_cells[programs, parts](
        q, keys, values, out, partial, table, slots, lengths, q.stride(1), keys.stride(0),
        values.stride(0), table.stride(0), rows * block * heads, scale, BLOCK=block, HEADS=heads,
        KV_HEADS=kv_heads, WIDTH=width, PADDED=padded, TILE=tile, KEYS=_KEYS, WHOLE=parts == 1,
        num_warps=4, num_stages=3 if padded * q.element_size() <= 256 else 1,
    )  # fmt: skip
    if parts > 1:
        join_parts[(rows * block * heads,)](partial, out, parts, width, padded, _MOST_PARTS)
    return out


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())
