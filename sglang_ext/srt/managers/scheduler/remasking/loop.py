"""The denoising loop. The host launches a pass, and only then reads the one before it.

SGLang admits requests, aborts them and sends their output. In between they live on a `Canvas`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat.api import ForwardMode, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.device import to_host
from sglang_ext.srt.layers.remasking import Arrival, Canvas
from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.settings import IDLE
from sglang_ext.srt.managers.scheduler.remasking import output
from sglang_ext.srt.managers.scheduler.remasking.forecast import Forecast
from sglang_ext.srt.managers.scheduler.remasking.memory import Memory


class Pass(NamedTuple):
    rows: int
    slots: np.ndarray  # bool: the requests that it was launched for, and that have not left
    progress: Tensor  # the host's copy, as it leaves it
    done: Any  # an event


class Denoiser:
    def __init__(self, scheduler: Scheduler, block: int, mask_id: int) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        if block % self.runner.page_size:
            raise ValueError("--page-size must divide the block length of Remasking")
        pool = self.runner.req_to_token_pool
        self.canvas = Canvas(pool.req_to_token, block, mask_id)
        self.memory, slots = Memory(scheduler, self.canvas), len(pool.req_to_token)
        graphs = getattr(self.runner.decode_cuda_graph_runner, "capture_bs", ())
        self.forecast = Forecast(slots, pool.size, sorted(graphs))
        self.reqs: dict[int, Req] = {}  # by slot
        self.known = np.zeros((slots, column.HEAD), np.int32)  # as of the last pass that was read
        self.flying: deque[Pass] = deque()
        self.reports = output.Reports(scheduler)

    def warm_up(self) -> None:
        self.runner.attn_backend.warm_up(self.runner.model, self.canvas.block, self.runner.dtype)
        self.canvas.warm_up(self.scheduler.model_config.vocab_size)

    def next_batch(self, admit: Callable[[], ScheduleBatch | None]) -> ScheduleBatch | None:
        """Drop the requests that SGLang has taken away, take in those it admits, and lay out."""
        self._leave([slot for slot, req in self.reqs.items() if not req.kv.holds_kv])
        scheduler = self.scheduler
        waiting = scheduler.waiting_queue or len(scheduler.dllm_manager.waiting_queue) > len(
            self.reqs
        )
        if waiting and (admitted := admit()):
            self._join(admitted.reqs)
            self.reports.admitted(admitted, self.reqs)
        if not (count := self._rows()) and self.flying:
            self._read(self.flying.popleft())  # it ends every request
            count = self._rows()
        return self._batch(count) if count else None

    def launch(self, forward_batch: Any) -> Any:
        rows, self.batch.dllm_config = self.rows, self.scheduler.dllm_config
        forward_batch.positions = rows.positions.view(-1)
        result = self.runner.forward(forward_batch)
        self.canvas.step(rows, result.logits_output.full_logits[: rows.masked.numel()])
        progress, done = to_host(self.canvas.progress), self.scheduler.device_module.Event()
        done.record()
        self.flying.append(Pass(len(rows.slots), self.known[:, column.END] > 0, progress, done))
        self.reports.used_graph = result.can_run_graph
        return result

    def collect(self) -> None:
        """Read the pass before the one that has just been launched."""
        if len(self.flying) > 1:
            self._read(self.flying.popleft())
        self.memory.share_a_prompt()
        self.reports.passed(self.reqs)

    def _join(self, reqs: list[Req]) -> None:
        arrivals = list(map(_arrival, reqs))
        for req, arrival in zip(reqs, arrivals, strict=True):
            self.reqs[arrival.slot], req.ext_state.denoising = req, True
            self.forecast.allowed[arrival.slot] = arrival.settings.steps
            self.memory.join(req)
            req.dllm_phase = None  # SGLang builds no batch for a request in none of its phases
        self.known[[arrival.slot for arrival in arrivals]] = self.canvas.join(arrivals)

    def _leave(self, slots: list[int]) -> None:
        if not slots:
            return
        self.canvas.leave(slots)
        self.known[slots] = 0
        for launched in self.flying:
            launched.slots[slots] = False
        for slot in slots:
            self.reqs.pop(slot).ext_state.denoising = False

    def _rows(self) -> int:
        if not self.reqs:
            return 0
        if not self.flying:
            return self.forecast.rows(self.known, np.zeros(len(self.known), bool), 0)
        return self.forecast.rows(self.known, self.flying[0].slots, self.flying[0].rows)

    def _batch(self, count: int) -> ScheduleBatch:
        """Its tensors have a row for each block. The host's copies of them are mere bounds."""
        scheduler, block = self.scheduler, self.canvas.block
        self.memory.grow(self.known, self.reqs)
        self.rows = rows = self.canvas.lay_out(count)
        bound = int(self.known[:, column.END].max()) * block
        self.batch = ScheduleBatch(
            reqs=list(self.reqs.values()), forward_mode=ForwardMode.DLLM_EXTEND,
            req_to_token_pool=scheduler.req_to_token_pool, tree_cache=scheduler.tree_cache,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            model_config=scheduler.model_config, spec_algorithm=scheduler.spec_algorithm,
            device=scheduler.device, input_ids=rows.input_ids.view(-1), req_pool_indices=rows.slots,
            seq_lens=rows.lengths, orig_seq_lens=rows.lengths, out_cache_loc=rows.cells.view(-1),
            seq_lens_cpu=torch.full((count,), bound), seq_lens_sum=count * bound,
            extend_num_tokens=count * block, extend_lens=[block] * count,
            prefix_lens=[bound - block] * count, extend_logprob_start_lens=[block] * count,
        )  # fmt: skip
        return self.batch

    def _read(self, launched: Pass) -> None:
        launched.done.synchronize()
        progress, before = launched.progress.numpy(), self.known
        self.known = after = np.where(launched.slots[:, None], progress[:, : column.HEAD], before)
        self.forecast.learn(before, after)
        (slots,) = np.nonzero(after[:, column.BLOCK] > before[:, column.BLOCK])
        reqs = [self.reqs[slot] for slot in slots.tolist()]
        if not reqs:
            return
        if not self.scheduler.tree_cache.disable:
            self.memory.prompts.extend(req for req in reqs if not req.output_ids)
        output.send(reqs, progress[slots, column.HEAD :], self.scheduler)
        if ended := [req for req in reqs if req.finished()]:
            self._leave([req.kv.req_pool_idx for req in ended])
            self.memory.release(ended)


def _arrival(req: Req) -> Arrival:
    """On 0.5.23, a request that is refused still runs for one block."""
    trace, made = req.ext_state.trace, len(req.output_ids)
    return Arrival(
        req.kv.req_pool_idx, req.origin_input_ids + req.output_ids, req.prefix_len,
        len(req.origin_input_ids) + req.sampling_params.max_new_tokens,
        max(trace.steps[:made], default=0) if trace else 0, trace.settings if trace else IDLE,
    )  # fmt: skip
