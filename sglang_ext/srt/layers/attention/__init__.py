"""Attention over many short sequences that lie in one run of tokens, and may share beginnings.

The mask is one span for each key: the queries that see it. So a tree of sequences, written depth
first, needs no page table, and a tile of the matmul is full however short they are.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.layers.attention import reference
from sglang_ext.srt.layers.device import has_kernels, to_device

__all__ = ["SpanMask", "attend", "warm_up"]

_BLOCK = 64


class SpanMask:
    """Key j is seen by the queries from `spans[0, j]` up to `spans[1, j]`. Each query sees one."""

    def __init__(self, spans: np.ndarray, queries: int, device: torch.device) -> None:
        self.spans, self.queries, self.device = spans.astype(np.int32), queries, device

    @cached_property
    def tiles(self) -> tuple[Tensor, ...]:
        """The spans, and as a sparse matrix, the blocks of keys that each block of queries sees."""
        firsts, tops = (np.arange(0, n, _BLOCK) for n in (self.spans.shape[1], self.queries))
        low, high = (
            np.minimum.reduceat(self.spans[0], firsts),
            np.maximum.reduceat(self.spans[1], firsts),
        )
        seen = (low < tops[:, None] + _BLOCK) & (high > tops[:, None])
        parts = *self.spans, np.r_[0, seen.sum(1).cumsum()], seen.nonzero()[1]
        joined = to_device(np.concatenate(parts, dtype=np.int32), self.device)
        return joined.split([len(part) for part in parts])

    @cached_property
    def blocks(self) -> list[reference.Block]:
        return reference.blocks(self.spans, self.queries, self.device)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: SpanMask, scale: float) -> Tensor:
    """Of `q` [N, heads, D] over `k` and `v` [M, KV heads, D], with no sync."""
    if not has_kernels(q.device) or q.dtype == torch.float32:
        return reference.attend(q, k, v, mask.blocks, scale)
    from sglang_ext.srt.layers.attention.kernels import attend_spans

    rows, heads, width = q.shape
    q, k, v = (x if x.stride()[1:] == (width, 1) else x.contiguous() for x in (q, k, v))
    out, padded = q.new_empty(q.shape), max(16, 1 << (width - 1).bit_length())
    attend_spans[(-(-rows // _BLOCK) * heads,)](
        q, k, v, out, *mask.tiles, rows, len(k), q.stride(0), k.stride(0), v.stride(0), scale,
        HEADS=heads, GROUP=heads // k.shape[1], WIDTH=width, PADDED=padded, BLOCK=_BLOCK,
        num_warps=4 if padded <= 128 else 8, num_stages=2 if padded <= 128 else 1,
    )  # fmt: skip
    return out


def warm_up(
    heads: int, kv_heads: int, width: int, dtype: torch.dtype, device: torch.device
) -> None:
    q, k = (torch.zeros(2, count, width, dtype=dtype, device=device) for count in (heads, kv_heads))
    attend(q, k, k, SpanMask(np.array([[0, 1], [2, 2]]), 2, device), 1.0)
