"""The scheduler's choice of a batch: who is admitted, who decodes, and who is retracted."""

from typing import Any

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import AddReqResult, PrefillAdder, Req, ScheduleBatch, Scheduler
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.scheduler.req_state import is_shadow, pack_of, wanted_from
from sglang_ext.srt.managers.scheduler.runtime import Runtime
from sglang_ext.srt.managers.scheduler.scoring import packs


def enqueue(original: Original, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> None:
    """Shadows never wait in the queue, so its limits and time-outs do not see them."""
    if not is_shadow(req):
        Runtime.current.pairs.end(req)
        original(scheduler, req, *args, **kwargs)


def order_queue(original: Original, policy: Any, queue: Any, *args: Any, **kwargs: Any) -> Any:
    returned = original(policy, queue, *args, **kwargs)
    Runtime.current.pairs.lead_the_queue(api.ordered_queue(queue, returned))
    Runtime.current.prefixes.forget_done()
    return returned


def prefix_limit(original: Original, req: Req, *args: Any) -> int:
    """The prefix cache holds no hidden states, so rows that we score must be computed."""
    limit, start, pack = original(req, *args), wanted_from(req), pack_of(req)
    if start < 0:
        return limit
    Runtime.current.weights.before_match(req)
    if pack:
        return min(limit, pack.root if Runtime.current.packing.reads_cache else 0)
    return min(limit, start)


def admit(
    original: Original, adder: PrefillAdder, req: Req, *args: Any, **kwargs: Any
) -> AddReqResult:
    if not packs.make_room(req, adder):
        return AddReqResult.OTHER
    if req.ext_state is None:
        return original(adder, req, *args, **kwargs)
    runtime, is_item = Runtime.current, req.ext_state.is_item
    step = runtime.scheduler.forward_ct
    if is_item and not (
        runtime.fairness.may_score(step, adder.running_batch) or runtime.pairs.is_mid_prefill()
    ):
        return AddReqResult.OTHER

    def add(sequence: Req) -> AddReqResult:
        if runtime.prefixes.must_wait(sequence, adder.tree_cache):
            return AddReqResult.CONTINUE
        verdict = original(adder, sequence, *args, **kwargs)
        if sequence in adder.can_run_list[-1:]:
            runtime.prefixes.claim(sequence, adder.tree_cache)
            if is_item:
                runtime.fairness.scored_at = step
        return verdict

    return runtime.pairs.add(req, adder, add) if req.ext_state.guided else add(req)


def defer_prefill(original: Original, scheduler: Scheduler, *args: Any, **kwargs: Any) -> bool:
    return not Runtime.current.pairs.is_mid_prefill() and original(scheduler, *args, **kwargs)


def before_decode(original: Original, scheduler: Scheduler, batch: ScheduleBatch) -> Any:
    if Runtime.current.pairs.shadows:
        for leader in Runtime.current.pairs.settle(batch):
            scheduler._add_request_to_queue(leader, is_retracted=True)
    return original(scheduler, batch)


def retraction_order(original: Original, reqs: list[Req]) -> list[int]:
    order, rows = original(reqs), {req: row for row, req in enumerate(reqs)}
    return [rows[req] for req in Runtime.current.pairs.together([reqs[row] for row in order])]


def retract(original: Original, *args: Any, **kwargs: Any) -> tuple[list[Req], float, list[Req]]:
    runtime, batch = Runtime.current, api.retracting_batch(args, kwargs)
    if runtime.pairs.has_stalled(batch):
        return [], runtime.scheduler.new_token_ratio_tracker.current, []
    retracted, ratio, aborted = original(*args, **kwargs)
    return retracted + runtime.pairs.settle(batch), ratio, aborted


def pause(original: Original, scheduler: Scheduler, request: Any) -> Any:
    result = original(scheduler, request)
    if request.mode == "retract":
        Runtime.current.pairs.restart_queued()
        if Runtime.current.remasking:
            api.requeue_diffusion(scheduler)
    return result
