"""What SGLang's `torch_native` attention lacks for speculation: tree masks and draft steps."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sglang_ext.srt.compat.api import TorchNativeAttnBackend, cached_kv, store_kv


def forward_extend(original: Any, backend: Any, *args: Any, save_kv_cache: bool = True) -> Tensor:
    """Return the attention of a verify step's drafts, each under its request's tree mask."""
    q, k, v, layer, forward_batch = args
    if not forward_batch.forward_mode.is_target_verify():
        return original(backend, q, k, v, layer, forward_batch, save_kv_cache)
    if save_kv_cache:
        store_kv(backend, layer, forward_batch.out_cache_loc, k, v)
    (keys, values), tree = cached_kv(backend, layer), forward_batch.spec_info
    nodes, window = tree.draft_token_num, layer.sliding_window_size
    queries = q.reshape(-1, nodes, layer.tp_q_head_num, layer.qk_head_dim).transpose(1, 2)
    tables = backend.req_to_token_pool.req_to_token

    outputs, offset = [], 0
    for index, length in enumerate(forward_batch.seq_lens.tolist()):
        slots = tables[forward_batch.req_pool_indices[index], : length + nodes]
        mask = tree.custom_mask[offset : offset + nodes * len(slots)].view(nodes, -1)
        offset += mask.numel()
        if window is not None and window > -1:
            own = forward_batch.positions[index * nodes :][:nodes]
            mask = mask & (torch.cat([torch.arange(length), own]) >= own[:, None] - window)
        key, value = (cache[slots].transpose(0, 1).to(q.dtype) for cache in (keys, values))
        attended = scaled_dot_product_attention(
            queries[index], key, value, mask, scale=layer.scaling, enable_gqa=True
        )
        outputs.append(attended.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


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
