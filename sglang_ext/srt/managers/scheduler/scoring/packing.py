"""Whether a scheduler serves packs, of what size, and with which parameters for each layer."""

import math
from collections import Counter
from typing import Any

import torch

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import RadixAttention, RadixLinearAttention, Scheduler
from sglang_ext.srt.layers import attention, delta
from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities, first_conflict

# These compute causal attention of a `Form`, unless the layer or the call says otherwise.
_BACKENDS = {
    "FlashAttentionBackend", "FlashInferAttnBackend", "HybridAttnBackend", "IntelAMXAttnBackend",
    "TorchNativeAttnBackend", "TritonAttnBackend", "TRTLLMHAAttnBackend",
}  # fmt: skip
_POOLS = "MHATokenToKVPool", "SWAKVPool", "HybridLinearKVPool"
_STATE_BYTES = 2**28  # of the gated delta states that a batch of packs saves at its forks


class Packing:
    def __init__(self, scheduler: Scheduler, capabilities: Capabilities) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        self.most_tokens = capabilities.max_scored_tokens
        self.layers: list[RadixAttention] = []
        self.delta_layers: list[RadixLinearAttention] = []
        self.reads_cache = False  # whether a pack's root may come from the prefix cache
        self.conflict = capabilities.logprob_conflict or self._conflict(capabilities)
        uses = Counter(layer.layer_id for layer in self.layers)
        self.shared_keys = {layer_id for layer_id, count in uses.items() if count > 1}

    def _conflict(self, capabilities: Capabilities) -> str | None:
        runner, config, parallel = self.runner, self.scheduler.model_config, api.get_parallel()
        modules, pool = list(runner.model.modules()), runner.token_to_kv_pool
        self.layers = [module for module in modules if isinstance(module, RadixAttention)]
        self.delta_layers = [x for x in modules if isinstance(x, RadixLinearAttention)]
        is_plain_pool = type(pool) is api.MHATokenToKVPool and pool.kv_cache_layout == "nhd"
        self.reads_cache = is_plain_pool and pool.dtype == runner.dtype
        backend = getattr(runner.attn_backend, "full_attn_backend", runner.attn_backend)
        linear = type(getattr(runner.attn_backend, "linear_attn_backend", None)).__name__
        graphs = getattr(runner.prefill_cuda_graph_runner, "prefill_backend_name", None)
        return first_conflict({
            "a deterministic mode": capabilities.deterministic,
            "--pp-size": capabilities.pipelined,
            "DP attention": api.is_dp_attention_enabled(),
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "full prefill graphs": graphs == "full",
            "n-gram embeddings": config.use_ngram_embedding,
            f"this model's cache, a {type(pool).__name__}": type(pool).__name__ not in _POOLS,
            "Mamba states other than those of gated delta layers": self._has_states
            and (linear != "GDNAttnBackend" or not all(map(_is_delta, self.delta_layers))),
            f"the attention backend {type(backend).__name__}": type(backend).__name__
            not in _BACKENDS,
            "this model's attention": not self.layers or not all(map(_is_causal, self.layers)),
        })  # fmt: skip

    @property
    def _has_states(self) -> bool:
        return getattr(self.runner.req_to_token_pool, "mamba_pool", None) is not None

    def limits(self) -> PackLimits:
        scheduler, pool = self.scheduler, self.runner.req_to_token_pool
        cache, limits = scheduler.tree_cache, PackLimits()
        if self._has_states and not cache.disable:
            on_grid = pool.enable_mamba_extra_buffer
            step = api.mamba_checkpoint_grid(scheduler.page_size) if on_grid else 1
            limits = PackLimits(states=pool.mamba_pool.size, state_step=step)
        if self.conflict:
            return limits
        batch = scheduler.chunked_prefill_size or api.get_schedule().max_prefill_tokens
        slots = min(scheduler.max_total_num_tokens, scheduler.swa_tokens_per_layer or math.inf)
        tokens = min(batch, self.most_tokens, int(slots) // 2)  # the rest is for generation
        # Each pack would compute a long context again, which the cache holds for single items.
        longest = tokens if self.reads_cache or cache.disable else tokens // 4
        has_cache = self.reads_cache and not cache.disable
        return limits._replace(tokens=tokens, longest=longest, has_cache=has_cache)

    def describe(self) -> str:
        if self.conflict:
            return f"one request each, because of {self.conflict}"
        return f"packed, up to {self.limits().tokens} tokens in a request"

    def tree(self, depths: Any, device: torch.device) -> delta.Tree | None:
        """Return the order in which the gated delta layers walk these tokens, if there are any."""
        if not self.delta_layers:
            return None
        layer = delta.Layer.of(self.delta_layers[0])
        most_states = _STATE_BYTES // (4 * math.prod(layer.state_shape))
        return delta.Tree(depths, layer.conv_weight.shape[1], most_states, device)

    def warm_up(self) -> None:
        dtype, device = self.runner.dtype, torch.device(self.runner.device)
        for owner in self.runner.model.modules():
            for layer in (x for x in owner.children() if isinstance(x, RadixAttention)):
                shape = layer.tp_q_head_num, layer.tp_k_head_num, layer.qk_head_dim
                form = attention.Form.of(layer, getattr(owner, "sinks", None))
                attention.warm_up(*shape, form, dtype, device)
        for layer in self.delta_layers[:1]:
            delta.warm_up(delta.Layer.of(layer), dtype)


def _is_causal(layer: RadixAttention) -> bool:
    return (
        type(layer) is RadixAttention
        and layer.attn_type == api.AttentionType.DECODER
        and layer.qk_head_dim == layer.v_head_dim
        and layer.pos_encoding_mode == "NONE"
        and layer.xai_temperature_len <= 0
        and not (layer.is_cross_attention or layer.use_irope)
        and getattr(layer, "out_dtype", None) is None
    )


def _is_delta(layer: RadixLinearAttention) -> bool:
    return (
        type(layer) is RadixLinearAttention
        and layer.q_dim == layer.k_dim
        and layer.activation in ("silu", "swish")
    )
