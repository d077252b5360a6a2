"""What SGLang's `torch_native` attention lacks: softcaps, window caches, and speculation."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import TorchNativeAttnBackend
from sglang_ext.srt.layers.attention import Form, reference

_QUERIES = 512  # at a time, which bounds the scores in memory


def forward(
    original: Any, backend: Any, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any,
    forward_batch: Any, save_kv_cache: bool = True,
) -> Tensor:  # fmt: skip
    """SGLang writes a window cache at its own slots, but reads it at those of the full one."""
    form, verifies = Form.of(layer), forward_batch.forward_mode.is_target_verify()
    in_window_cache = backend.use_sliding_window_kv_pool and form.window is not None
    is_causal = layer.attn_type == api.AttentionType.DECODER and not layer.is_cross_attention
    if not (verifies or (is_causal and (in_window_cache or form.softcap))):
        return original(backend, q, k, v, layer, forward_batch, save_kv_cache)
    if save_kv_cache and k is not None and v is not None:
        api.store_kv(backend, layer, forward_batch.out_cache_loc, k, v)
    cache, tables = api.cached_kv(backend, layer), backend.req_to_token_pool.req_to_token
    q, outputs = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), []
    for request, rows, seen in masks(forward_batch, form.window):
        keys = seen.any(0).nonzero()[:, 0]  # the slots of keys outside the window may be freed
        slots = tables[forward_batch.req_pool_indices[request], keys].long()
        slots = api.window_slots(backend, slots) if in_window_cache else slots
        key, value = (part[slots].to(q.dtype) for part in cache)
        outputs.append(reference.masked(q[rows], key, value, seen[:, keys], form))
    return torch.cat(outputs).flatten(1)


def masks(forward_batch: Any, window: int | None) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield a request, some of its rows in the batch, and which of its keys each of those sees."""
    mode, tree, row, offset = forward_batch.forward_mode, forward_batch.spec_info, 0, 0
    for request, length in enumerate(forward_batch.seq_lens.tolist()):
        positions, drafts = torch.arange(length), None
        if mode.is_target_verify():  # `length` is without the drafts
            count = tree.draft_token_num
            positions = torch.cat([positions, forward_batch.positions[row : row + count]])
            drafts = tree.custom_mask[offset : offset + count * len(positions)].view(count, -1)
            offset += drafts.numel()
        else:
            count = 1 if mode.is_decode() else int(forward_batch.extend_seq_lens[request])
        for own in positions[-count:, None].split(_QUERIES):
            seen = positions <= own if drafts is None else drafts
            seen = seen if window is None else seen & (positions >= own - window)
            yield request, slice(row, row := row + len(own)), seen


class _DraftStep(TorchNativeAttnBackend):
    """A draft's decoding step, which also sees the tokens drafted before it."""

    def __init__(self, runner: Any, drafted: int) -> None:
        super().__init__(runner)
        self.drafted = drafted

    def forward_decode(self, *args: Any, **kwargs: Any) -> Tensor:
        q, k, v, layer, forward_batch = args
        longer = copy.copy(forward_batch)
        longer.seq_lens = forward_batch.seq_lens + self.drafted
        return super().forward_decode(q, k, v, layer, longer, **kwargs)


class _DraftSteps:
    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = [_DraftStep(runner, step + 1) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Do nothing: the backends read the batch itself."""


def draft_steps(original: object, factory: Any) -> _DraftSteps | None:
    steps = factory.speculative_num_steps
    return _DraftSteps(factory.draft_model_runner, steps) if steps > 1 else None


def draft_extend(original: object, factory: Any) -> None:
    """Return None, so that the draft model extends through its ordinary backend."""
