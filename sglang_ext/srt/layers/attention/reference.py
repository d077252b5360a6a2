"""The PyTorch twins of `kernels.py`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sglang_ext.srt.layers.device import to_device

_QUERIES = 128


class Form(NamedTuple):
    """What a layer does beyond its mask."""

    scale: float
    window: int | None = None  # how many positions back a query sees
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, the score of one more key, whose value is zero

    @classmethod
    def of(cls, layer: Any, sinks: Tensor | None = None) -> "Form":
        """Return the form of SGLang's `RadixAttention`."""
        window = layer.sliding_window_size if layer.sliding_window_size > 0 else None
        return cls(float(layer.scaling), window, layer.logit_cap or None, sinks)


class Block(NamedTuple):
    queries: slice
    keys: Tensor  # those that any of the queries sees
    seen: Tensor  # bool [queries, keys]
    distances: Tensor  # in positions, [queries, keys]


def blocks(spans: np.ndarray, queries: int, device: torch.device) -> list[Block]:
    found = []
    for top in range(0, queries, _QUERIES):
        rows = np.arange(top, min(top + _QUERIES, queries))[:, None]
        keys = np.flatnonzero((spans[0] <= rows[-1]) & (spans[1] > top))
        seen = (spans[0, keys] <= rows) & (rows < spans[1, keys])
        span = slice(top, top + _QUERIES)
        distances = spans[2, rows - queries] - spans[2, keys]
        found.append(Block(span, *(to_device(x, device) for x in (keys, seen, distances))))
    return found


def attend(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], form: Form) -> Tensor:
    out = q.new_empty(q.shape)
    for queries, keys, seen, distances in blocks:
        seen = seen if form.window is None else seen & (distances <= form.window)
        out[queries] = masked(q[queries], k[keys], v[keys], seen, form)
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
        out[rows] = masked(*parts, seen, Form(scale)).unflatten(0, (count, block))
    return out


def masked(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, form: Form) -> Tensor:
    """Return each query's attention over the keys that it has `seen`, which holds any window."""
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    if form.softcap is None and form.sinks is None:
        found = scaled_dot_product_attention(q, k, v, seen, scale=form.scale, enable_gqa=True)
        return found[0].transpose(0, 1)
    k, v = (part[0].float().repeat_interleave(q.shape[1] // k.shape[1], 0) for part in (k, v))
    scores = q[0].float() @ k.mT * form.scale
    scores = scores if form.softcap is None else (scores / form.softcap).tanh() * form.softcap
    scores = scores.where(seen, -torch.inf)
    total = scores.logsumexp(2, keepdim=True)
    total = total if form.sinks is None else total.logaddexp(form.sinks[:, None, None])
    return ((scores - total).exp() @ v).transpose(0, 1).to(q.dtype)
