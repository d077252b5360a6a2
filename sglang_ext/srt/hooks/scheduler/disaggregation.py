"""A request's hand-over from a prefill server to a decode server.

The first token's record travels in SGLang's two rows for top logprobs, which such a request leaves
unused. A mark beside them shows that the prefill server has the plugin too.
"""

from http import HTTPStatus
from typing import Any

import numpy as np
import torch

from sglang_ext.srt.compat.api import FINISH_ABORT, Req, ScheduleBatch, finish_after_step
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.req_state import OutputRecords, logprobs_of
from sglang_ext.srt.managers.scheduler.runtime import Runtime


def _mark(req: Req) -> int:
    """A buffer is used again, so each request has its own mark."""
    return 1 + (req.bootstrap_room or 0) % (2**31 - 1)


def _output(req: Req) -> OutputRecords | None:
    return logprobs.output if (logprobs := logprobs_of(req)) else None


def _rows(buffers: Any, slot: int) -> list[torch.Tensor]:
    return [buffers.output_top_logprobs_idx[slot], buffers.output_top_logprobs_val[slot]]


def send(original: Original, buffers: Any, req: Req, *args: Any, **kwargs: Any) -> None:
    original(buffers, req, *args, **kwargs)
    if req.ext_state is None or req.ext_state.is_item:
        return
    buffers.output_token_logprobs_idx[req.metadata_buffer_index, 1] = _mark(req)
    if output := _output(req):
        record = torch.tensor(np.frombuffer(bytes(output.data[: output.record_bytes]), np.int32))
        rows = _rows(buffers, req.metadata_buffer_index)
        for row, words in zip(rows, record.split(len(rows[0])), strict=False):
            row.view(torch.int32)[: len(words)] = words


def receive(original: Original, queue: Any, arrival: Any) -> Any:
    req, slot, buffers = arrival.req, arrival.metadata_buffer_index, queue.metadata_buffers
    if (output := _output(req)) and not req.output_ids:
        words = torch.cat([row.view(torch.int32) for row in _rows(buffers, slot)])
        output.write(0, words.cpu().numpy().tobytes()[: output.record_bytes])
    needs_plugin = req.ext_state is not None and req.ext_state.asked.needs_plugin
    if needs_plugin and buffers.output_token_logprobs_idx[slot, 1] != _mark(req):
        cause = "the prefill server runs without sglang-ext"
        finish_after_step(req, FINISH_ABORT(cause, HTTPStatus.BAD_REQUEST))
    return original(queue, arrival)


def enter(original: Original, batch: ScheduleBatch) -> None:
    """These requests take new slots with no prefill: handed over, or back after a retraction."""
    original(batch)
    Runtime.current.forget_plan()
    for state in filter(None, (req.ext_state for req in batch.reqs)):
        state.has_new_slot = True
