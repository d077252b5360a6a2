"""The tokenizer manager, as results come back: from the scheduler's message to `meta_info`."""

import logging
from http import HTTPStatus
from typing import Any

from sglang_ext.api import wire
from sglang_ext.srt.compat.api import ReqState, TokenizerManager, new_output_ids, unwrap_from_pickle
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.io_struct import RESULT_KEY
from sglang_ext.srt.managers.tokenizer import json_pieces
from sglang_ext.srt.managers.tokenizer.reply import arrays, forced_closes, lists, openai_logprobs
from sglang_ext.srt.managers.tokenizer.req_state import NO_KEYS, ParsedKeys, received
from sglang_ext.srt.managers.tokenizer.spelling import spelling_of

logger = logging.getLogger(__name__)
_LACKS_PLUGIN = "this server's scheduler runs without sglang-ext"


def receive(original: Original, manager: TokenizerManager, recv_obj: Any) -> Any:
    info = unwrap_from_pickle(getattr(recv_obj, "customized_info", None))
    results = info and info.pop(RESULT_KEY, None)
    if info is not None:
        recv_obj.customized_info = info  # even if it is empty, so that SGLang calls `annotate`
    for row, state in enumerate(map(manager.rid_to_state.get, recv_obj.rids)):
        if state is None or not (asked := getattr(state.obj, "ext_keys", None)):
            continue
        if results and (result := results[row]) is not None:
            received(state).add(result)
            if state.obj.ext_prompt:
                state.obj.ext_prompt.result = received(state).prompt
            if result.budgeted:
                forced_closes.count(state, result.closes, new_output_ids(recv_obj, row))
        elif asked is not NO_KEYS and not hasattr(state, "ext_received"):
            received(state)
            _fail_if_ignored(manager, recv_obj, row, asked)
    return original(manager, recv_obj)


def _fail_if_ignored(manager: TokenizerManager, recv_obj: Any, row: int, asked: ParsedKeys) -> None:
    """The request's first output has no result of ours, so its scheduler lacks the plugin."""
    reason = recv_obj.finished_reasons[row]
    if reason and reason["type"] == "abort":
        return
    if not asked.message.needs_plugin:
        if budget := asked.message.budget:
            logger.warning("%s is not enforced: %s", budget.key, _LACKS_PLUGIN)
        return
    if reason is None:
        manager.abort_request(recv_obj.rids[row])
    logprobs = asked.message.logprobs
    keys = ", ".join(sorted(asked.params.model_fields_set)) or (logprobs and logprobs.only_ours)
    recv_obj.finished_reasons[row] = {
        "type": "abort",
        "message": f"{keys} cannot be served: {_LACKS_PLUGIN}",
        "status_code": HTTPStatus.BAD_REQUEST,
        "err_type": "BadRequestError",
    }


def annotate(
    original: Original, manager: Any, meta_info: Any, state: ReqState, *args: Any, **kwargs: Any
) -> None:
    original(manager, meta_info, state, *args, **kwargs)
    if (held := getattr(state, "ext_received", None)) is None:
        return
    if held.forced is not None:
        meta_info["thinking_forced"] = held.forced
    if held.unmask_steps is not None:
        meta_info["first_unmask_steps"] = held.unmask_steps[_stream_start(manager, state) :]


def _stream_start(manager: TokenizerManager, state: ReqState) -> int:
    """Return the first output token that this reply covers."""
    incremental = state.obj.stream and manager.incremental_streaming_output
    return state.last_output_offset if incremental else 0


def add_logprobs(
    original: Original,
    manager: TokenizerManager,
    meta_info: dict[str, Any],
    state: ReqState,
    top_logprobs_num: int,
    token_ids_logprob: list[int] | None,
    return_text_in_logprobs: bool,
    finished: bool,
) -> None:
    as_arrays, route = state.obj.ext_keys.params.logprob_arrays, state.obj.ext_route
    if state.obj.ext_prompt or (route.in_pieces and not finished):
        return
    if route.vllm and finished and received(state).prompt:
        route.vllm.arrays[meta_info["id"]] = arrays.prompt_of(state, route.vllm.top_k)
    if state.obj.ext_keys.rows:
        token_ids_logprob = []  # SGLang asks only whether there are any
    if not as_arrays or route.openai:
        tokenizer = manager.tokenizer if return_text_in_logprobs and not route.openai else None
        lazy = route.in_pieces and not lists.are_recorded(manager)
        tables = lists.fill(state, tokenizer, lazy)
        original(
            manager, meta_info, state, top_logprobs_num, token_ids_logprob,
            return_text_in_logprobs, finished,
        )  # fmt: skip
        meta_info.update(tables)
        if route.openai and manager.tokenizer is not None:
            openai_logprobs.respell(state, spelling_of(manager.tokenizer))
    if as_arrays and (finished or state.obj.stream):
        start = _stream_start(manager, state)
        meta_info["logprob_arrays"] = arrays.reply(state, start)
    if route.echoes:
        lists.trim_echo(meta_info, state)


def coalesce(
    original: Original, manager: TokenizerManager, out_list: list[Any], *args: Any, **kwargs: Any
) -> dict[str, Any]:
    out = original(manager, out_list, *args, **kwargs)
    if "logprob_arrays" in out.get("meta_info", ()):
        chunks = [chunk["meta_info"]["logprob_arrays"] for chunk in out_list]
        out["meta_info"]["logprob_arrays"] = arrays.join_outputs(chunks)
    steps = [chunk.get("meta_info", {}).get("first_unmask_steps") for chunk in out_list]
    if any(steps):
        out["meta_info"]["first_unmask_steps"] = [step for part in steps for step in part or ()]
    return out


def respond(original: Original, content: Any, *args: Any, **kwargs: Any) -> Any:
    write = json_pieces.response if json_pieces.in_pieces.get() else original
    return write(content, *args, **kwargs)


def export(original: Original, exporter: Any, obj: Any, out_dict: dict[str, Any]) -> Any:
    """SGLang writes a record with `json`, which would stop in mid-line at an array."""
    record = original(exporter, obj, out_dict)
    if halves := record.get("logprob_arrays"):
        record["logprob_arrays"] = {name: wire.encode_arrays(half) for name, half in halves.items()}
    return record
