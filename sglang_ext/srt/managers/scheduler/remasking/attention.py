"""The attention backend of Remasking. It plans nothing, so a pass needs nothing from the host."""

from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import RadixAttention
from sglang_ext.srt.layers.attention import attend_cached
from sglang_ext.srt.managers.scheduler.capabilities import first_conflict


class BlockAttention(api.TorchNativeAttnBackend):
    """Each row of a batch is one block, and sees its request up to that block's end."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        pool, parallel = runner.token_to_kv_pool, api.get_parallel()
        is_plain_pool = type(pool) is api.MHATokenToKVPool and pool.kv_cache_layout == "nhd"
        conflicts = {
            f"this KV cache, a {type(pool).__name__}, or its layout": not is_plain_pool,
            "DP attention": api.is_dp_attention_enabled(),
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "--enable-two-batch-overlap": api.get_exec().overlap.enable_two_batch_overlap,
        }
        if conflict := first_conflict(conflicts):
            raise ValueError(f"--dllm-algorithm Remasking cannot run with {conflict}")
        self.invariant = api.get_exec().deterministic.enable_deterministic_inference

    def warm_up(self, model: Any, block: int, dtype: torch.dtype) -> None:
        """Compile the kernel that splits a row's keys among programs, and the one that does not."""
        layer = next(module for module in model.modules() if isinstance(module, RadixAttention))
        table = self.req_to_token_pool.req_to_token
        q = table.new_zeros(1, block, layer.tp_q_head_num, layer.qk_head_dim, dtype=dtype)
        slots = table.new_zeros(1, dtype=torch.int64)
        for invariant in False, True:
            attend_cached(q, *api.cached_kv(self, layer), table, slots, slots + 1, 1.0, invariant)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Do nothing: the kernel reads only a graph's own inputs."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        """All rows store their keys and values first, so each sees its request's earlier rows."""
        if save_kv_cache:
            api.store_kv(self, layer, batch.out_cache_loc, k, v)
        slots, lengths = batch.req_pool_indices, batch.seq_lens
        blocks = q.reshape(len(slots), -1, layer.tp_q_head_num, layer.qk_head_dim)
        cache = *api.cached_kv(self, layer), self.req_to_token_pool.req_to_token
        attended = attend_cached(blocks, *cache, slots, lengths, layer.scaling, self.invariant)
        return attended.view(len(q), -1)
