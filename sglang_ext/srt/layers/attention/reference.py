"""The PyTorch twins of `kernels.py`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sglang_ext.srt.layers.device import to_device

_QUERIES = 128


class Block(NamedTuple):
    queries: slice
    keys: Tensor  # those that any of the queries sees
    seen: Tensor  # bool [queries, keys]


def blocks(spans: np.ndarray, queries: int, device: torch.device) -> list[Block]:
    found = []
    for top in range(0, queries, _QUERIES):
        rows = np.arange(top, min(top + _QUERIES, queries))[:, None]
        keys = np.flatnonzero((spans[0] <= rows[-1]) & (spans[1] > top))
        seen = (spans[0, keys] <= rows) & (rows < spans[1, keys])
        span = slice(top, top + _QUERIES)
        found.append(Block(span, to_device(keys, device), to_device(seen, device)))
    return found


def attend(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float) -> Tensor:
    out = q.new_empty(q.shape)
    for queries, keys, seen in blocks:
        out[queries] = _masked(q[queries], k[keys], v[keys], seen, scale)
    return out


def attend_cached(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
) -> Tensor:
    out, block, top = q.new_empty(q.shape), q.shape[1], 0
    for slot, count in torch.stack(slots.unique_consecutive(return_counts=True), 1).tolist():
        rows, top = slice(top, top + count), top + count
        cells = table[slot, : int(lengths[rows].max())]
        ends = lengths[rows].repeat_interleave(block)[:, None]
        seen = torch.arange(len(cells), device=q.device) < ends
        parts = q[rows].flatten(0, 1), keys[cells].to(q.dtype), values[cells].to(q.dtype)
        out[rows] = _masked(*parts, seen, scale).unflatten(0, (count, block))
    return out


def _masked(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float) -> Tensor:
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    attended = scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return attended[0].transpose(0, 1)
