"""Launching a pass: as a batch of SGLang's scheduler, or as a repeat of one with as many rows."""

import copy
from typing import Any

import torch

from sglang_ext.srt.compat.api import ForwardMode, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.remasking import Canvas


class Passes:
    def __init__(self, scheduler: Scheduler, canvas: Canvas) -> None:
        self.scheduler, self.canvas = scheduler, canvas
        self.runner = scheduler.tp_worker.model_runner
        self.earlier: dict[int, Any] = {}  # the last `ForwardBatch` with each count of rows

    def batch(self, count: int, reqs: list[Req], blocks: int) -> ScheduleBatch:
        """Return a batch with a row for each block. Its lengths on the host are upper bounds."""
        scheduler, block, rows = self.scheduler, self.canvas.block, self.canvas.rows(count)
        bound = blocks * block
        self.last = ScheduleBatch(
            reqs=reqs, forward_mode=ForwardMode.DLLM_EXTEND,
            req_to_token_pool=scheduler.req_to_token_pool, tree_cache=scheduler.tree_cache,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            model_config=scheduler.model_config, spec_algorithm=scheduler.spec_algorithm,
            device=scheduler.device, input_ids=rows.input_ids.view(-1), req_pool_indices=rows.slots,
            seq_lens=rows.lengths, orig_seq_lens=rows.lengths, out_cache_loc=rows.cells.view(-1),
            seq_lens_cpu=torch.full((count,), bound), seq_lens_sum=count * bound,
            extend_num_tokens=count * block, extend_lens=[block] * count,
            prefix_lens=[bound - block] * count, extend_logprob_start_lens=[block] * count,
        )  # fmt: skip
        return self.last

    def accept(self, forward_batch: Any) -> None:
        """Keep SGLang's `forward_batch` for reuse. It still points at the canvas's rows."""
        count, self.last.dllm_config = forward_batch.batch_size, self.scheduler.dllm_config
        forward_batch.positions = self.canvas.rows(count).positions.view(-1)
        self.earlier[count] = forward_batch

    def launch(self, count: int) -> Any:
        rows = self.canvas.lay_out(count)
        result = self.runner.forward(copy.copy(self.earlier[count]))
        self.canvas.step(rows, result.logits_output.full_logits[: rows.masked.numel()])
        return result
