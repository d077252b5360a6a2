"""Gated delta layers, as in Qwen3.5, for which SGLang has only compiled kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from sglang_ext.platform.attention import masks
from sglang_ext.srt.compat.api import layer_states
from sglang_ext.srt.layers.delta import Layer, reference

# By layer, request and draft: what advances the states along the path to that draft.
_paths: dict[int, list[list[Callable[[], Tensor]]]] = {}


def forward(
    original: object, backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor,
    b: Tensor, **_: object,
) -> Tensor:  # fmt: skip
    """Run each request from its slot's states. A verify step leaves them for `commit` to change."""
    weights, cache, mode = Layer.of(layer), layer_states(backend, layer), forward_batch.forward_mode
    slots, outputs = backend.forward_metadata.mamba_cache_indices.tolist(), []

    def advance(request: int, rows: Tensor | slice, keep: bool = True) -> Tensor:
        past, state = cache.conv[0][slots[request]], cache.temporal[slots[request]]
        channels, wide = torch.cat([past.T, mixed_qkv[rows]]), state.to(torch.float32, copy=True)
        mixed = reference.convolve(channels.unfold(0, past.shape[1] + 1, 1), weights)
        output = reference.recur(mixed, a[rows], b[rows], weights, wide)
        if keep:
            past.copy_(channels[-past.shape[1] :].T), state.copy_(wide)
        return output

    if mode.is_target_verify():
        _paths[layer.layer_id] = []
        for request, rows, seen in masks(forward_batch, None):
            paths = [row.nonzero()[:, 0] + rows.start for row in seen[:, -len(seen) :]]
            outputs += [advance(request, path, keep=False)[-1:] for path in paths]
            _paths[layer.layer_id].append([partial(advance, request, path) for path in paths])
    else:
        for request, span in enumerate(pairwise(backend.forward_metadata.query_start_loc.tolist())):
            if mode.is_extend() and not forward_batch.extend_prefix_lens[request]:
                cache.conv[0][slots[request]].zero_(), cache.temporal[slots[request]].zero_()
            outputs.append(advance(request, slice(*span)))
    return torch.cat(outputs)[None].to(mixed_qkv.dtype)


def commit(original: object, backend: Any, last_correct_step_indices: Tensor, **_: object) -> None:
    """Advance each request's states through its accepted drafts."""
    for requests in _paths.values():
        for paths, last in zip(requests, last_correct_step_indices.tolist(), strict=True):
            paths[last]()


def gated_norm(original: object, norm: Any, x: Tensor, z: Tensor) -> Tensor:
    assert norm.norm_before_gate and norm.group_size is None
    gate = z.float().sigmoid() if norm.activation == "sigmoid" else silu(z.float())
    return (rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * gate).to(x.dtype)


def gate_output(original: object, x: Tensor, gate: Tensor, **_: object) -> Tensor:
    return x * gate.reshape(x.shape).sigmoid()


def split_projections(
    original: object, channels: Tensor, gates: Tensor, _: int, heads: int, __: int, width: int
) -> tuple[Tensor, ...]:
    """Return the channels to convolve, the output's gate, and the gates `b` and `a`."""
    mixed, z = channels.tensor_split([channels.shape[1] - heads * width], 1)
    return mixed, z.unflatten(1, (heads, width)), *gates.chunk(2, 1)


def has_no_buffer(original: object, *_: object) -> bool:
    """SGLang then caches a state only where a request ends, and turns overlap off."""
    return False
