"""The denoising loop. The host launches a pass, and only then reads those before it.

SGLang admits requests, aborts them and sends their output. In between they live on a `Canvas`.
Every choice follows from the requests alone, and none from a clock, so all ranks make the same.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.device import to_host
from sglang_ext.srt.layers.remasking import Arrival, Canvas
from sglang_ext.srt.layers.remasking import progress as column
from sglang_ext.srt.layers.remasking.settings import IDLE
from sglang_ext.srt.managers.scheduler.remasking import output
from sglang_ext.srt.managers.scheduler.remasking.forecast import Forecast
from sglang_ext.srt.managers.scheduler.remasking.memory import Memory
from sglang_ext.srt.managers.scheduler.remasking.passes import Passes

_LEAD = 4  # further passes that the device gets before the host turns to slow work


class Pass(NamedTuple):
    rows: int
    slots: np.ndarray  # bool: the requests that it was launched for, and that have not left
    progress: Tensor  # the host's copy of the table after this pass
    done: Any  # an event


class Denoiser:
    def __init__(self, scheduler: Scheduler, block: int, mask_id: int) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        if block % self.runner.page_size:
            raise ValueError("--page-size must divide the block length of Remasking")
        pool = self.runner.req_to_token_pool
        graphs = sorted(getattr(self.runner.decode_cuda_graph_runner, "capture_bs", ()))
        self.canvas = Canvas(pool.req_to_token, block, mask_id, max([pool.size, *graphs]))
        self.memory, self.passes = Memory(scheduler, self.canvas), Passes(scheduler, self.canvas)
        self.forecast = Forecast(len(pool.req_to_token), block, pool.size, graphs)
        # Without graphs, a launch takes the host as long as the pass takes the device.
        self.lead = _LEAD if graphs and not scheduler.require_mlp_sync else 0
        self.reqs: dict[int, Req] = {}  # by slot
        self.known = self.forecast.guess.copy()  # as of the last pass that was read
        self.in_flight: deque[Pass] = deque()
        self.guessed = 0  # how many of those passes the forecast has followed
        self.reports = output.Reports(scheduler)

    def warm_up(self) -> None:
        self.runner.attn_backend.warm_up(self.runner.model, self.canvas.block, self.runner.dtype)
        self.canvas.warm_up(self.scheduler.model_config.vocab_size)

    def next_batch(self, admit: Callable[[], ScheduleBatch | None]) -> ScheduleBatch | None:
        """Drop the requests that SGLang has taken away, and take in those that it admits."""
        self._leave([slot for slot, req in self.reqs.items() if not req.kv.holds_kv])
        scheduler = self.scheduler
        if scheduler.waiting_queue or len(scheduler.dllm_manager.waiting_queue) > len(self.reqs):
            self._run_ahead(self.lead)
            if admitted := admit():
                self._join(admitted.reqs)
                self.reports.admitted(admitted, self.reqs)
        while not (count := self._rows()) and self.in_flight:
            self.memory.release(self._read())
        if not count:
            return None
        blocks = int(self.known[:, column.END].max())
        return self.passes.batch(count, list(self.reqs.values()), blocks)

    def launch(self, forward_batch: Any) -> Any:
        self.passes.accept(forward_batch)
        return self._launch(forward_batch.batch_size)

    def collect(self) -> None:
        """Read all passes but the one that has just been launched, and tidy up after them."""
        ended, memory = [], self.memory
        while len(self.in_flight) > 1:
            ended += self._read()
        self._run_ahead(len(ended) + len(memory.prompts) + memory.running_low(self.known))
        while ended and self.in_flight and not self._rows():  # the last replies do not wait
            ended += self._read()
        memory.release(ended)
        memory.share_prompts(len(self.in_flight))
        self.reports.passed(self.reqs)

    def _run_ahead(self, passes: int) -> None:
        for _ in range(min(passes, self.lead + 1 - len(self.in_flight), self.lead)):
            if (count := self._rows()) not in self.passes.earlier:
                return
            self._launch(count)

    def _launch(self, count: int) -> Any:
        self.memory.grow(self.known, self.reqs, len(self.in_flight))
        result = self.passes.launch(count)
        progress, done = to_host(self.canvas.progress), self.scheduler.device_module.Event()
        done.record()
        self.in_flight.append(Pass(count, self.known[:, column.END] > 0, progress, done))
        self.reports.used_graph = result.can_run_graph
        return result

    def _join(self, reqs: list[Req]) -> None:
        arrivals = list(map(_arrival, reqs))
        for req, arrival in zip(reqs, arrivals, strict=True):
            self.reqs[arrival.slot], req.ext_state.denoising = req, True
            self.forecast.allowed[arrival.slot] = arrival.settings.steps
            self.memory.join(req)
            req.dllm_phase = None  # SGLang builds no batch for a request in none of its phases
        slots = [arrival.slot for arrival in arrivals]
        self.known[slots] = self.forecast.guess[slots] = self.canvas.join(arrivals)

    def _leave(self, slots: list[int]) -> None:
        if not slots:
            return
        self.canvas.leave(slots)
        self.known[slots] = self.forecast.guess[slots] = 0
        for launched in self.in_flight:
            launched.slots[slots] = False
        for slot in slots:
            self.reqs.pop(slot).ext_state.denoising = False

    def _rows(self) -> int:
        """Return the next pass's count of rows: 0 if those under way should end every request."""
        if not self.reqs:
            return 0
        for launched in list(self.in_flight)[self.guessed :]:
            self.forecast.follow(launched.slots, launched.rows)
        self.guessed = len(self.in_flight)
        return self.forecast.rows()

    def _read(self) -> list[Req]:
        """Send the blocks that the oldest pass finished. Returns the requests that have ended."""
        launched = self.in_flight.popleft()
        launched.done.synchronize()
        progress, before = launched.progress.numpy(), self.known
        self.known = after = np.where(launched.slots[:, None], progress[:, : column.HEAD], before)
        self.forecast.learn(before, after)
        self.guessed = 0
        (slots,) = np.nonzero(after[:, column.BLOCK] > before[:, column.BLOCK])
        reqs = [self.reqs[slot] for slot in slots.tolist()]
        if not reqs:
            return []
        self.memory.stored([req for req in reqs if not req.output_ids])
        output.send(reqs, progress[slots, column.HEAD :], self.scheduler)
        ended = [req for req in reqs if req.finished()]
        self._leave([req.kv.req_pool_idx for req in ended])
        return ended


def _arrival(req: Req) -> Arrival:
    """Return the request as the canvas takes it. On 0.5.23, a refused one still runs a block."""
    trace, made = req.ext_state.trace, len(req.output_ids)
    return Arrival(
        req.kv.req_pool_idx, req.origin_input_ids + req.output_ids, req.prefix_len,
        len(req.origin_input_ids) + req.sampling_params.max_new_tokens,
        max(trace.steps[:made], default=0) if trace else 0, trace.settings if trace else IDLE,
    )  # fmt: skip
