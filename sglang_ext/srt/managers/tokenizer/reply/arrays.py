"""A request's results as arrays, and `meta_info["logprob_arrays"]`."""

from functools import lru_cache
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.results import ARRAYS
from sglang_ext.srt.compat.api import ReqState
from sglang_ext.srt.layers.logprobs.scan import record_layout
from sglang_ext.srt.managers.tokenizer.req_state import received

Arrays = dict[str, np.ndarray]


def shape_of(state: ReqState) -> tuple[int, int]:
    """Return the request's k, and its number of shared candidates."""
    return state.obj.top_logprobs_num, len(state.obj.token_ids_logprob or ())


@lru_cache(maxsize=64)
def no_tokens(top_k: int, candidates: int) -> Arrays:
    return record_layout.unpack(bytearray(), top_k, candidates)


def prompt_of(state: ReqState, top_k: int) -> Arrays:
    """Return every field of the scored prompt tokens. The scheduler may have had a larger k."""
    prompt = received(state).prompt
    arrays = no_tokens(top_k, shape_of(state)[1]) | (prompt.arrays if prompt else {})
    return arrays | {name: arrays[name][:, :top_k] for name in ("top_ids", "top_logprobs")}


def output_from(state: ReqState, start: int) -> Arrays:
    """Return every field of the output tokens from `start` on."""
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


def reply(state: ReqState, start: int) -> dict[str, Any]:
    """Return `meta_info["logprob_arrays"]`, with the output tokens from `start` on."""
    params, (top_k, candidates) = state.obj.ext_keys.params, shape_of(state)
    options = {
        None: True,
        "top_k": top_k > 0,
        "candidate_ids": candidates > 0 or state.obj.ext_keys.rows is not None,
        "return_entropy": params.return_entropy,
        "return_ranks": params.return_ranks,
    }
    names = [name for name, array in ARRAYS.items() if options.get(array.option)]

    def half(arrays: Arrays) -> dict[str, Any]:
        fields = {name: wire.finite(arrays[name]) for name in names}
        if params.logprob_arrays == "base64":
            return wire.encode_arrays(fields)
        return {k: a.tolist() for k, a in fields.items()} if state.obj.ext_route.openai else fields

    held = received(state)
    held.prompt_reply = held.prompt_reply or half(prompt_of(state, top_k))
    return {"prompt": held.prompt_reply, "output": half(output_from(state, start))}


def join_outputs(replies: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one reply for several chunks of an incremental stream."""
    parts = [wire.decode_arrays(reply["output"]) for reply in replies]
    output = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    encoded = isinstance(replies[0]["output"]["logprobs"], dict)
    return replies[-1] | {"output": wire.encode_arrays(output) if encoded else output}
