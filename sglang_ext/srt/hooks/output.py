"""The way back: from a batch's result in the scheduler to `meta_info` in the tokenizer manager."""

from typing import Any

from sglang.srt.managers.io_struct import unwrap_from_pickle
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.tokenizer_manager import ReqState, TokenizerManager

from sglang_ext import params, wire
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.hooks.runtime import Runtime
from sglang_ext.srt.managers import lists, outputs, replies, writing
from sglang_ext.srt.managers.state import is_shadow
from sglang_ext.srt.managers.thinking import request as thinking


def collect(original: Original, scheduler: Scheduler, batch: ScheduleBatch, result: Any) -> Any:
    step = getattr(result, "ext", None)
    if step is not None and step.deliveries:
        # SGLang is about to wait for its own copies, which were queued after ours. A decoding
        # step's records are read only after that.
        if step.is_prefill:
            (result.copy_done or scheduler.device_module).synchronize()
        for deliver in step.deliveries:
            deliver()
        step.deliveries.clear()
    outcome = original(scheduler, batch, result)
    if Runtime.current.pairs.shadows:
        Runtime.current.pairs.after_result(batch)
    return outcome


def stream(original: Original, streamer: Any, reqs: list[Req], *args: Any, **kwargs: Any) -> None:
    original(streamer, Runtime.current.without_shadows(reqs), *args, **kwargs)


def send_abort(original: Original, scheduler: Scheduler, message: Any, req: Req) -> None:
    if not is_shadow(req):
        Runtime.current.pairs.end(req)
        original(scheduler, message, req)


def send(original: Original, streamer: Any, reqs: list[Req]) -> dict[str, list[Any]]:
    info, parcels = original(streamer, reqs), list(map(outputs.take_parcel, reqs))
    return info | {outputs.KEY: parcels} if any(parcels) else info


def receive(original: Original, manager: TokenizerManager, recv_obj: Any) -> Any:
    info = unwrap_from_pickle(getattr(recv_obj, "customized_info", None))
    if info is not None:
        for index, parcel in enumerate(info.pop(outputs.KEY, ())):
            if parcel is not None and (state := manager.rid_to_state.get(recv_obj.rids[index])):
                outputs.put_parcel(state, parcel)
                thinking.count_closes(state, recv_obj.output_ids[index])
        recv_obj.customized_info = info  # even if it is empty, so that SGLang calls `annotate`
    return original(manager, recv_obj)


def annotate(
    original: Original,
    manager: TokenizerManager,
    meta_info: dict[str, Any],
    state: ReqState,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(manager, meta_info, state, *args, **kwargs)
    if (held := getattr(state, "ext", None)) is None:
        return
    if held.thought is not None:
        meta_info["thinking_forced"] = held.forced
    if held.steps is not None:
        meta_info["first_unmask_steps"] = held.steps[_stream_start(manager, state) :]


def _stream_start(manager: TokenizerManager, state: ReqState) -> int:
    """The first output token that this reply covers."""
    incremental = state.obj.stream and manager.incremental_streaming_output
    return state.last_output_offset if incremental else 0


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
    in_pieces = getattr(state.obj, "ext_in_pieces", False)
    if in_pieces and not finished:
        return
    if not options.logprob_arrays or options.for_chat:
        tokenizer = manager.tokenizer if return_text_in_logprobs else None
        tables = lists.fill(state, tokenizer, lazy=in_pieces and not lists.are_recorded(manager))
        original(
            manager, meta_info, state, top_logprobs_num, token_ids_logprob,
            return_text_in_logprobs, finished,
        )  # fmt: skip
        meta_info.update(tables)
    if options.logprob_arrays and (finished or state.obj.stream):
        start = _stream_start(manager, state)
        meta_info["logprob_arrays"] = replies.arrays_reply(state, options, start)
    if options.for_echo:
        lists.trim_echo(meta_info, state, options)


def coalesce(
    original: Original, manager: TokenizerManager, out_list: list[Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    out = original(manager, out_list, *args, **kwargs)
    if "logprob_arrays" in out.get("meta_info", ()):
        chunks = [chunk["meta_info"]["logprob_arrays"] for chunk in out_list]
        out["meta_info"]["logprob_arrays"] = replies.join_outputs(chunks)
    steps = [chunk.get("meta_info", {}).get("first_unmask_steps") for chunk in out_list]
    if any(steps):
        out["meta_info"]["first_unmask_steps"] = [step for part in steps for step in part or ()]
    return out


def respond(original: Original, content: Any, *args: Any, **kwargs: Any) -> Any:
    return (writing.response if writing.in_pieces.get() else original)(content, *args, **kwargs)


def export(original: Original, exporter: Any, obj: Any, out_dict: dict[str, Any]) -> Any:
    """SGLang writes a record with `json`, which would stop in mid-line at an array."""
    record = original(exporter, obj, out_dict)
    if halves := record.get("logprob_arrays"):
        record["logprob_arrays"] = {name: wire.encode_arrays(half) for name, half in halves.items()}
    return record
