"""The PyTorch twin of `kernels.py`."""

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
        a, b, c = (part.transpose(0, 1)[None] for part in (q[queries], k[keys], v[keys]))
        attended = scaled_dot_product_attention(a, b, c, seen, scale=scale, enable_gqa=True)
        out[queries] = attended[0].transpose(0, 1)
    return out
