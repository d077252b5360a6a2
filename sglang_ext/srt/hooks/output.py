"""The way back: from a batch's result in the scheduler to `meta_info` in the tokenizer manager."""

from typing import Any

from sglang.srt.managers.io_struct import unwrap_from_pickle
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager

from sglang_ext import params
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers import outputs, replies


def collect(original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: Any) -> Any:
    step = getattr(result, "ext", None)
    if step is not None and step.deliveries:
        # SGLang is about to wait for its own copies, which were queued after ours.
        (result.copy_done or scheduler.device_module).synchronize()
        for deliver in step.deliveries:
            deliver()
        step.deliveries.clear()
    return original(scheduler, batch, result)


def send(original: Original, streamer: Any, reqs: list[Req]) -> dict[str, list[Any]]:
    info = original(streamer, reqs)
    parcels = [outputs.take_parcel(req) for req in reqs]
    return info | {outputs.KEY: parcels} if any(parcels) else info


def receive(original: Original, manager: TokenizerManager, recv_obj: Any) -> Any:
    info = unwrap_from_pickle(getattr(recv_obj, "customized_info", None))
    if info is not None:
        for rid, parcel in zip(recv_obj.rids, info.pop(outputs.KEY, ()), strict=False):
            if parcel is not None and rid in manager.rid_to_state:
                outputs.put_parcel(manager.rid_to_state[rid], parcel)
        recv_obj.customized_info = info or None
    return original(manager, recv_obj)


def reply(
    original: Original,
    manager: TokenizerManager,
    meta_info: dict[str, Any],
    state: ReqState,
    top_logprobs_num: int,
    token_ids_logprob: list[int] | None,
    return_text_in_logprobs: bool,
    finished: bool,
) -> None:
    options = getattr(state.obj, "ext", params.DEFAULTS)
    if not options.logprob_arrays or options.for_chat:
        replies.fill_lists(state, manager.tokenizer if return_text_in_logprobs else None)
        original(
            manager, meta_info, state, top_logprobs_num, token_ids_logprob,
            return_text_in_logprobs, finished,
        )  # fmt: skip
    if options.logprob_arrays and (finished or state.obj.stream):
        incremental = state.obj.stream and manager.incremental_streaming_output
        start = state.last_output_offset if incremental else 0
        meta_info["logprob_arrays"] = replies.arrays_reply(state, options, start)


def coalesce(
    original: Original, manager: TokenizerManager, out_list: list[Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    out = original(manager, out_list, *args, **kwargs)
    if "logprob_arrays" in out.get("meta_info", ()):
        chunks = [chunk["meta_info"]["logprob_arrays"] for chunk in out_list]
        out["meta_info"]["logprob_arrays"] = replies.join_outputs(chunks)
    return out
