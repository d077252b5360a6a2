"""What leaves the denoising loop: finished blocks, and SGLang's statistics."""

import dataclasses
from typing import Any

import numpy as np

from sglang_ext.srt.compat.api import Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.logprobs.scan.record_layout import FIXED_WORDS
from sglang_ext.srt.layers.remasking import progress as column

_TURNS_PER_REPORT = 40  # of the scheduler's loop


def send(reqs: list[Req], words: np.ndarray, scheduler: Scheduler) -> None:
    """Hand each request its block, as the `words` of its places. A stop cuts what is sent."""
    places = words.reshape(len(reqs), -1, column.PLACE_WORDS)
    records = np.zeros((*places.shape[:2], FIXED_WORDS), np.int32)
    records[..., :2] = places[..., [column.TOKEN, column.LOGPROB]]
    blocks = places[..., column.TOKEN].tolist(), places[..., column.FIXED_AT].tolist(), records
    for req, tokens, steps, record in zip(reqs, *blocks, strict=True):
        state, made, first = req.ext_state, len(req.output_ids), req.seqlen % len(tokens)
        if state.trace is not None:
            state.trace.steps[made:] = steps[first:]
        if state.logprobs and state.logprobs.output:
            state.logprobs.output.write(made, record[first:].tobytes())
        req.output_ids.extend(tokens[first:])
        req.update_finish_state(new_accepted_len=len(tokens) - first)
        scheduler.metrics_reporter.num_generated_tokens += len(tokens) - first
        if req.finished():
            req.time_stats.set_completion_time()
    scheduler.output_streamer.stream_output(reqs, False)


class Reports:
    """SGLang's log line and metrics: for each admission, and now and then in between."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.used_graph = scheduler, False
        self.last: ScheduleBatch

    def admitted(self, batch: ScheduleBatch, running: dict[int, Req]) -> None:
        self.last = batch
        self._report(running, log_input_tokens=sum(r.seqlen - r.prefix_len for r in batch.reqs))

    def passed(self, running: dict[int, Req]) -> None:
        if self.scheduler.forward_ct % _TURNS_PER_REPORT == 0:
            fields = (field.name for field in dataclasses.fields(self.last.prefill_stats))
            self._report(running, num_new_seqs=0, **{x: 0 for x in fields if x.endswith("tokens")})

    def _report(self, running: dict[int, Req], **counts: Any) -> None:
        scheduler, stats = self.scheduler, self.last.prefill_stats
        counts["num_running_reqs"] = stats.num_running_reqs.from_reqs(
            list(running.values()), scheduler.enable_priority_scheduling
        )
        scheduler.metrics_reporter.report_prefill_stats(
            self.last, dataclasses.replace(stats, **counts), self.used_graph
        )
