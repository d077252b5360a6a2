"""Packs in the scheduler: many scored items that SGLang takes for one request.

SGLang admits a pack and reserves its KV slots as for any prefill. For its forward pass, we set the
positions and stand in for the attention backend. A pack's keys and values are never stored.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import PrefillAdder, RadixAttention, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers import attention
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities, first_conflict
from sglang_ext.srt.managers.scheduler.req_state import pack_of

logger = logging.getLogger(__name__)
# These compute plain causal attention, unless the layer or the call says otherwise.
_PLAIN_BACKENDS = {
    "FlashAttentionBackend", "FlashInferAttnBackend", "HybridAttnBackend", "IntelAMXAttnBackend",
    "TorchNativeAttnBackend", "TritonAttnBackend", "TRTLLMHAAttnBackend",
}  # fmt: skip


class Packing:
    """Whether this scheduler serves packs, and of what size."""

    def __init__(self, scheduler: Scheduler, capabilities: Capabilities) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        self.most_tokens = capabilities.max_scored_tokens
        self.layers: list[RadixAttention] = []
        self.conflict = capabilities.logprob_conflict or self._conflict(capabilities)

    def _conflict(self, capabilities: Capabilities) -> str | None:
        runner, config, parallel = self.runner, self.scheduler.model_config, api.get_parallel()
        modules = list(runner.model.modules())
        self.layers = [module for module in modules if isinstance(module, RadixAttention)]
        pool, backend = runner.token_to_kv_pool, type(runner.attn_backend).__name__
        is_plain_pool = type(pool) is api.MHATokenToKVPool and pool.kv_cache_layout == "nhd"
        graphs = getattr(runner.prefill_cuda_graph_runner, "prefill_backend_name", None)
        return first_conflict({
            "a deterministic mode": capabilities.deterministic,
            "--pp-size": capabilities.pipelined,
            "DP attention": api.is_dp_attention_enabled(),
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "full prefill graphs": graphs == "full",
            "n-gram embeddings": config.use_ngram_embedding,
            f"this model's cache, a {type(pool).__name__}": not is_plain_pool,
            "a quantised KV cache": is_plain_pool and pool.dtype != runner.dtype,
            f"the attention backend {backend}": backend not in _PLAIN_BACKENDS,
            "this model's attention": not self.layers
            or not all(map(_is_plain, self.layers))
            or len({layer.layer_id for layer in self.layers}) < len(self.layers)
            or any(getattr(module, "sinks", None) is not None for module in modules),
        })  # fmt: skip

    def limits(self) -> PackLimits:
        if self.conflict:
            return PackLimits()
        scheduler = self.scheduler
        batch = scheduler.chunked_prefill_size or api.get_schedule().max_prefill_tokens
        # Half of the pool stays free for generation.
        tokens = min(batch, self.most_tokens, scheduler.max_total_num_tokens // 2)
        windows = [layer.sliding_window_size for layer in self.layers]
        longest = min([tokens, *(window for window in windows if window > 0)])
        return PackLimits(tokens, longest, not scheduler.tree_cache.disable)

    def describe(self) -> str:
        if self.conflict:
            return f"one request each, because of {self.conflict}"
        return f"packed, up to {self.limits().tokens} tokens in a request"

    def warm_up(self) -> None:
        shapes = {(x.tp_q_head_num, x.tp_k_head_num, x.qk_head_dim) for x in self.layers}
        for shape in shapes:
            attention.warm_up(*shape, self.runner.dtype, torch.device(self.runner.device))


def _is_plain(layer: RadixAttention) -> bool:
    return (
        type(layer) is RadixAttention
        and layer.attn_type == api.AttentionType.DECODER
        and layer.qk_head_dim == layer.v_head_dim
        and layer.pos_encoding_mode == "NONE"
        and layer.xai_temperature_len <= 0
        and not (layer.is_cross_attention or layer.use_irope or layer.logit_cap)
        and getattr(layer, "out_dtype", None) is None
    )


def make_room(req: Req, adder: PrefillAdder) -> bool:
    """Whether `req` may join the batch. Packs share one only with packs, and are never chunked."""
    is_pack, batch = pack_of(req) is not None, adder.can_run_list
    if batch and is_pack != (pack_of(batch[0]) is not None):
        return False
    if is_pack and adder.rem_chunk_tokens is not None:
        needed = adder.ceil_paged_tokens(len(req.origin_input_ids) - req.prefix_len)
        if batch:
            return needed <= adder.rem_chunk_tokens
        adder.rem_chunk_tokens = max(adder.rem_chunk_tokens, needed)  # mixed chunks take a share
    return True


class PackedBatch:
    """A batch of packs. Its keys are the cached roots of all, and then its own tokens."""

    def __init__(self, reqs: list[Req], packing: Packing) -> None:
        self.reqs, self.packing = reqs, packing
        depths, ends, cached, first = [], [], [], 0
        for row, req in enumerate(reqs):
            pack, skipped = pack_of(req), req.prefix_len
            assert pack is not None
            depths.append(np.frombuffer(pack.depths, np.int32)[skipped:])
            ends.append(np.frombuffer(pack.ends, np.int32)[skipped:] + (first - skipped))
            stop = first + len(depths[-1])
            cached.append(np.stack(np.broadcast_arrays(first, stop, row, np.arange(skipped))))
            first = stop
        roots, self.depths = np.concatenate(cached, 1), np.concatenate(depths, dtype=np.int64)
        self.spans = np.c_[roots[:2], np.stack([np.arange(first), np.concatenate(ends)])]
        self.root_cells = roots[2:]  # the request, and the position in it

    @classmethod
    def of(cls, batch: ScheduleBatch, packing: Packing) -> "PackedBatch | None":
        """A pack that has run any other way says so in its result, and its items come again."""
        whole = (pack_of(req) and req.extend_end == len(req.origin_input_ids) for req in batch.reqs)
        servable = not packing.conflict and batch.forward_mode.is_extend() and all(whole)
        return cls(batch.reqs[:], packing) if servable else None

    def forward(self, run: Callable[[], Any], forward_batch: Any) -> Any:
        runner, device = self.packing.runner, forward_batch.positions.device
        forward_batch.positions = to_device(self.depths, device)
        if forward_batch.mrope_positions is not None:
            forward_batch.mrope_positions = forward_batch.positions.repeat(3, 1)
        self.mask, self.slots = attention.SpanMask(self.spans, len(self.depths), device), None
        if self.root_cells.size:
            owners, places = to_device(self.root_cells, device)
            rows = forward_batch.req_pool_indices[owners]
            self.slots = runner.req_to_token_pool.req_to_token[rows, places]
        backend, self.attended = runner.attn_backend, 0
        self.stock_attend, backend.forward = backend.forward, self._attend
        try:
            output = run()
        finally:
            del backend.forward
        if self.attended == len(self.packing.layers):
            for req in self.reqs:
                req.ext_state.logprobs.prompt.packed = True
        else:
            self.packing.conflict = "this model's attention"
            logger.warning("This model's attention is not plain, so items are no longer packed.")
        return output

    def _attend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any, *args: Any, **extras: Any
    ) -> Tensor:
        is_plain = len(q) == len(self.depths) and all(x is None for x in extras.values())
        if k is None or v is None or not is_plain or not q.dtype == k.dtype == v.dtype:
            return self.stock_attend(q, k, v, layer, *args, **extras)
        self.attended += 1
        if self.slots is not None:
            pool = self.packing.runner.token_to_kv_pool
            k = torch.cat([pool.get_key_buffer(layer.layer_id).index_select(0, self.slots), k])
            v = torch.cat([pool.get_value_buffer(layer.layer_id).index_select(0, self.slots), v])
        q = q.reshape(len(q), layer.tp_q_head_num, -1)
        return attention.attend(q, k, v, self.mask, layer.scaling).flatten(1)
