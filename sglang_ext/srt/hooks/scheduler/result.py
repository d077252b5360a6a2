"""A batch's result in the scheduler: onto each request, and out to the detokenizer."""

from typing import Any

from sglang_ext.srt.compat.api import Req, ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.io_struct import RESULT_KEY
from sglang_ext.srt.managers.scheduler.req_state import is_shadow, logprobs_of
from sglang_ext.srt.managers.scheduler.runtime import Runtime
from sglang_ext.srt.managers.scheduler.scoring import hidden_states


def _deliveries(result: Any) -> list[Any]:
    return result.ext_step.deliveries if hasattr(result, "ext_step") else []


def can_emit_early(original: Original, processor: Any, result: Any, batch: ScheduleBatch) -> bool:
    """Tokens must not leave before their logprobs are delivered."""
    return not _deliveries(result) and original(processor, result, batch)


def collect(original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: Any) -> Any:
    if deliveries := _deliveries(result):
        if not result.ext_step.pipelined:
            # SGLang is about to wait for its own copies, which were queued after ours.
            (result.copy_done or scheduler.device_module).synchronize()
        for deliver in deliveries:
            deliver()
        deliveries.clear()
    outcome = original(scheduler, batch, result)
    if Runtime.current.pairs.shadows:
        Runtime.current.pairs.after_result(batch)
    return outcome


def list_prompt(
    original: Original, processor: Any, row: int, req: Req, *args: Any, **kwargs: Any
) -> None:
    """SGLang lists no prompt that is ours, even where it computes the output's logprobs."""
    if logprobs_of(req) is None:
        original(processor, row, req, *args, **kwargs)


def stream(original: Original, streamer: Any, reqs: list[Req], *args: Any, **kwargs: Any) -> None:
    visible = [req for req in reqs if req.ext_state is None or req.ext_state.shadow is None]
    original(streamer, visible, *args, **kwargs)


def send_abort(original: Original, scheduler: Scheduler, message: Any, req: Req) -> None:
    if not is_shadow(req):
        Runtime.current.pairs.end(req)
        original(scheduler, message, req)


def send(original: Original, streamer: Any, reqs: list[Req]) -> dict[str, list[Any]]:
    info = original(streamer, reqs)
    results = [
        req.ext_state and req.ext_state.take_result(req.output_ids, req.send_token_offset)
        for req in reqs
    ]
    replies = getattr(streamer.send_to_detokenizer, "socket", True) is not None
    for req, result in zip(reqs, results, strict=True):
        hidden_states.send_ahead(req, result, replies)
    return info | {RESULT_KEY: results} if any(results) else info
