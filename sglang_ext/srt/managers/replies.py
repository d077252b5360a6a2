"""Results in `meta_info`: as arrays, or in SGLang's own lists, which are built in bulk."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice, repeat
from typing import Any

import numpy as np
from sglang.srt.managers.tokenizer_manager import ReqState

from sglang_ext import wire
from sglang_ext.params import Params
from sglang_ext.srt.layers.logprobs import record_layout
from sglang_ext.srt.managers.outputs import received

Arrays = dict[str, np.ndarray]


def _shape(state: ReqState) -> tuple[int, int]:
    """The request's k, and its number of shared candidates."""
    return state.obj.top_logprobs_num, len(state.obj.token_ids_logprob or ())


@lru_cache(maxsize=64)
def _no_tokens(top_k: int, candidates: int) -> Arrays:
    return record_layout.unpack(bytearray(), top_k, candidates)


def _output_from(state: ReqState, start: int) -> Arrays:
    """Every field of the output tokens from `start` on."""
    top_k, candidates = _shape(state)
    if (records := received(state).records) is not None:
        size = 4 * record_layout.words(top_k, candidates)
        return record_layout.unpack(records[start * size :], top_k, candidates)
    arrays = dict(_no_tokens(top_k, candidates))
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


def _finite(array: np.ndarray) -> np.ndarray:
    """Contiguous, with the lowest float32 for minus infinity."""
    if array.dtype.kind == "f" and array.size and not array.min() >= wire.LOWEST:
        array = np.maximum(array, wire.LOWEST)
    return np.ascontiguousarray(array)


def arrays_reply(state: ReqState, params: Params, start: int) -> dict[str, Any]:
    """`meta_info["logprob_arrays"]`, with the output tokens from `start` on."""
    top_k, candidates = _shape(state)
    asked = {
        "token_ids": True,
        "logprobs": True,
        "top_ids": top_k > 0,
        "top_logprobs": top_k > 0,
        "candidate_logprobs": candidates > 0 or params.candidate_ids is not None,
        "entropy": params.return_entropy,
        "ranks": params.return_ranks,
    }

    def reply(arrays: Arrays) -> dict[str, Any]:
        fields = {name: _finite(arrays[name]) for name, wanted in asked.items() if wanted}
        if params.logprob_arrays == "base64":
            return wire.encode_arrays(fields)
        return {name: a.tolist() for name, a in fields.items()} if params.for_chat else fields

    held = received(state)
    if not held.prompt_reply:
        scored = {} if held.prompt is None else held.prompt.arrays
        held.prompt_reply = reply(_no_tokens(top_k, candidates) | scored)
        if params.last_token is not None and scored:
            held.prompt_reply["is_greedy"] = np.array_equal(scored["argmax"], scored["token_ids"])
    return {"prompt": held.prompt_reply, "output": reply(_output_from(state, start))}


def join_outputs(replies: list[dict[str, Any]]) -> dict[str, Any]:
    """One reply for several chunks of an incremental stream."""
    parts = [wire.decode_arrays(reply["output"]) for reply in replies]
    output = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    encoded = isinstance(replies[0]["output"]["logprobs"], dict)
    return replies[-1] | {"output": wire.encode_arrays(output) if encoded else output}


def trim_echo(meta_info: dict[str, Any], state: ReqState, params: Params) -> None:
    """Drop what the completions route asked SGLang for only to get the prompt's entries."""
    if state.obj.sampling_params.get("max_new_tokens") == 0:
        meta_info["output_token_logprobs"], meta_info["output_top_logprobs"] = [], []
        meta_info["output_token_logprobs_length"] = 0
    for name in ("input_top_logprobs", "output_top_logprobs") if params.hide_top else ():
        meta_info[name] = [row and [] for row in meta_info.get(name, ())]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of new tuples hold no cycles, yet would start thousands of collections."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _triples(logprobs: np.ndarray, ids: np.ndarray, tokenizer: Any) -> list[Any]:
    """SGLang's `(logprob, id, text)`, nested as the arrays are. An id is decoded only once."""
    flat_ids = np.broadcast_to(ids, logprobs.shape).ravel()
    texts: Any = repeat(None)
    if tokenizer is not None and flat_ids.size:
        distinct, inverse = np.unique(flat_ids, return_inverse=True)
        texts = np.array(tokenizer.batch_decode(distinct[:, None].tolist()), object)[inverse]
    triples = zip(_finite(logprobs).ravel().data, flat_ids.data, texts, strict=False)
    if logprobs.ndim == 1:
        return list(triples)
    return [list(islice(triples, logprobs.shape[1])) for _ in range(len(logprobs))]


def fill_lists(state: ReqState, tokenizer: Any) -> None:
    """Add what is new to the lists that SGLang replies from. With `tokenizer`, they hold text."""
    held, (top_k, candidates) = received(state), _shape(state)

    def extend(side: str, arrays: Arrays, nested_top: bool) -> None:
        lists = {"token": ("logprobs", arrays["token_ids"])}
        if nested_top:
            lists["top"] = "top_logprobs", arrays["top_ids"]
        if candidates:
            lists["token_ids"] = "candidate_logprobs", np.array(state.obj.token_ids_logprob)
        with _collector_paused():
            for kind, (name, ids) in lists.items():
                getattr(state, f"{side}_{kind}_logprobs").extend(
                    _triples(arrays[name], ids, tokenizer)
                )

    if held.prompt is not None and not held.listed:
        held.listed = True
        arrays = _no_tokens(top_k, candidates) | held.prompt.arrays
        flat = top_k > 0 and state.obj.return_flat_raw_top_logprobs
        [(_, first_id, text)] = _triples(np.zeros(1), np.array(held.prompt.first_id), tokenizer)
        state.input_token_logprobs.append((None, first_id, text))
        state.input_top_logprobs.append(None)
        state.input_token_ids_logprobs.append(None)
        extend("input", arrays, top_k > 0 and not flat)
        if flat:
            values = _finite(arrays["top_logprobs"])
            state.input_top_logprobs_scheduler_flat = values, arrays["top_ids"], 1
    if held.records:
        arrays = _output_from(state, len(state.output_token_logprobs))
        flat = top_k > 0 and state.obj.return_flat_raw_output_top_logprobs
        extend("output", arrays, top_k > 0 and not flat)
        if flat:
            state.output_top_logprobs_val.extend(_finite(arrays["top_logprobs"]).tolist())
            state.output_top_logprobs_idx.extend(arrays["top_ids"].tolist())
