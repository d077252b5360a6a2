"""A request's results as arrays, and `meta_info["logprob_arrays"]`."""

from functools import lru_cache
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.srt.compat.api import ReqState
from sglang_ext.srt.layers.logprobs.scan import record_layout
from sglang_ext.srt.managers.tokenizer.req_state import received

Arrays = dict[str, np.ndarray]


def shape_of(state: ReqState) -> tuple[int, int]:
    """The request's k, and its number of shared candidates."""
    return state.obj.top_logprobs_num, len(state.obj.token_ids_logprob or ())


@lru_cache(maxsize=64)
def no_tokens(top_k: int, candidates: int) -> Arrays:
    return record_layout.unpack(bytearray(), top_k, candidates)


def prompt_of(state: ReqState, top_k: int) -> Arrays:
    """Every field of the scored prompt tokens. The scheduler may have had a larger k."""
    prompt = received(state).prompt
    arrays = no_tokens(top_k, shape_of(state)[1]) | (prompt.arrays if prompt else {})
    return arrays | {name: arrays[name][:, :top_k] for name in ("top_ids", "top_logprobs")}


def output_from(state: ReqState, start: int) -> Arrays:
    """Every field of the output tokens from `start` on."""
    top_k, candidates = shape_of(state)
    if (records := received(state).records) is not None:
        size = 4 * record_layout.words(top_k, candidates)
        return record_layout.unpack(records[start * size :], top_k, candidates)
    arrays = dict(no_tokens(top_k, candidates))
    # SGLang reports a token even for a request that generates none.
    stop = 0 if state.obj.sampling_params.get("max_new_tokens") == 0 else None
    for name, rows in {
        "token_ids": state.output_token_logprobs_idx,
        "logprobs": state.output_token_logprobs_val,
        "top_ids": state.output_top_logprobs_idx,
        "top_logprobs": state.output_top_logprobs_val,
        "candidate_logprobs": state.output_token_ids_logprobs_val,
    }.items():
        if rows[start:stop]:
            arrays[name] = np.array(rows[start:stop], arrays[name].dtype)
    return arrays


def finite(array: np.ndarray) -> np.ndarray:
    """Contiguous, with the lowest float32 for minus infinity."""
    if array.dtype.kind == "f" and array.size and not array.min() >= wire.LOWEST:
        array = np.maximum(array, wire.LOWEST)
    return np.ascontiguousarray(array)


def reply(state: ReqState, start: int) -> dict[str, Any]:
    """`meta_info["logprob_arrays"]`, with the output tokens from `start` on."""
    params, origin = state.obj.ext_asked.params, state.obj.ext_origin
    (top_k, candidates), item = shape_of(state), origin.item
    asked = {
        "token_ids": True,
        "logprobs": True,
        "top_ids": top_k > 0,
        "top_logprobs": top_k > 0,
        "candidate_logprobs": candidates > 0
        or state.obj.ext_asked.rows is not None
        or (item is not None and item.candidate_ids is not None),
        "entropy": params.return_entropy,
        "ranks": params.return_ranks,
    }

    def half(arrays: Arrays) -> dict[str, Any]:
        fields = {name: finite(arrays[name]) for name, wanted in asked.items() if wanted}
        if params.logprob_arrays == "base64":
            return wire.encode_arrays(fields)
        return {name: a.tolist() for name, a in fields.items()} if origin.openai else fields

    held = received(state)
    if not held.prompt_reply:
        held.prompt_reply = half(scored := prompt_of(state, top_k))
        if item is not None and (prompt := held.prompt) is not None:
            greedy = scored["argmax"] == scored["token_ids"]
            held.prompt_reply["is_greedy"] = greedy if item.pack else bool(greedy.all())
            held.prompt_reply["weight_version"] = prompt.weight_version
            if origin.hidden_states:
                held.prompt_reply["hidden_states"] = scored["hidden_states"]
            if prompt.pack_limits is not None:
                held.prompt_reply |= {"packed": prompt.packed, "limits": tuple(prompt.pack_limits)}
    return {"prompt": held.prompt_reply, "output": half(output_from(state, start))}


def join_outputs(replies: list[dict[str, Any]]) -> dict[str, Any]:
    """One reply for several chunks of an incremental stream."""
    parts = [wire.decode_arrays(reply["output"]) for reply in replies]
    output = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    encoded = isinstance(replies[0]["output"]["logprobs"], dict)
    return replies[-1] | {"output": wire.encode_arrays(output) if encoded else output}
