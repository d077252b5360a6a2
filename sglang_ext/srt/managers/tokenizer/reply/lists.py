"""Results in SGLang's own lists, built in bulk from the arrays."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any

import numpy as np

from sglang_ext.api.wire import finite
from sglang_ext.srt.compat.api import ReqState, TokenizerManager
from sglang_ext.srt.managers.tokenizer.json_pieces import LazyList, row_slices
from sglang_ext.srt.managers.tokenizer.reply.arrays import Arrays, output_from, prompt_of, shape_of
from sglang_ext.srt.managers.tokenizer.req_state import received
from sglang_ext.srt.managers.tokenizer.spelling import spelling_of


def _triples(
    tokenizer: Any, logprobs: np.ndarray, ids: np.ndarray, lengths: np.ndarray | None = None
) -> list[Any]:
    """Return SGLang's `(logprob, id, text)`, nested as the arrays are. Rows may have `lengths`."""
    if lengths is not None:
        kept = np.arange(logprobs.shape[1]) < lengths[:, None]
        flat = iter(_triples(tokenizer, logprobs[kept], ids[kept]))
        return [list(islice(flat, length)) or None for length in lengths.tolist()]
    flat_ids = np.broadcast_to(ids, logprobs.shape).ravel().data
    texts = repeat(None) if tokenizer is None else map(spelling_of(tokenizer).alone, flat_ids)
    triples = zip(finite(logprobs).ravel().data, flat_ids, texts, strict=False)
    if logprobs.ndim == 1:
        return list(triples)
    return [list(islice(triples, logprobs.shape[1])) for _ in range(len(logprobs))]


class _Table(LazyList):
    """A nested list of triples after the members of `start`, which never exists whole."""

    def __init__(self, start: list[Any], tokenizer: Any, *arrays: np.ndarray) -> None:
        self.start, self.tokenizer, (logprobs, ids, *lengths) = start, tokenizer, arrays
        self.arrays = logprobs, np.broadcast_to(ids, logprobs.shape), *lengths

    def slices(self) -> Iterator[list[Any]]:
        yield self.start
        for rows in row_slices(self.arrays[0]):
            yield _triples(self.tokenizer, *(array[rows] for array in self.arrays))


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


def are_recorded(manager: TokenizerManager) -> bool:
    """Whether SGLang logs, dumps or exports its replies, for which it needs real lists."""
    return bool(
        manager.request_logger.log_requests
        or manager.dump_requests_folder
        or manager.crash_dump_folder
        or manager.request_metrics_exporter_manager.exporter_enabled()
    )


def fill(state: ReqState, tokenizer: Any, lazy: bool) -> dict[str, LazyList]:
    """Add what is new to the lists that SGLang replies from. With `tokenizer`, they hold text.

    If `lazy`, the nested lists are left as they are, and what replaces them is returned.
    """
    held, (top_k, candidates) = received(state), shape_of(state)
    tables: dict[str, LazyList] = {}

    def extend(side: str, arrays: Arrays, nested_top: bool) -> None:
        lists: dict[str, tuple[np.ndarray, ...]] = {}
        lists["token"] = arrays["logprobs"], arrays["token_ids"]
        if nested_top:
            lists["top"] = arrays["top_logprobs"], arrays["top_ids"]
        if candidates:
            lists["token_ids"] = arrays["candidate_logprobs"], np.array(state.obj.token_ids_logprob)
        elif side == "input" and (rows := state.obj.ext_keys.rows) and len(rows.ids):
            lists["token_ids"] = arrays["candidate_logprobs"], rows.ids, rows.lengths
        with _collector_paused():
            for kind, parts in lists.items():
                name = f"{side}_{kind}_logprobs"
                if lazy and parts[0].ndim > 1:
                    tables[name] = _Table(getattr(state, name), tokenizer, *parts)
                else:
                    getattr(state, name).extend(_triples(tokenizer, *parts))

    if held.prompt is not None and not held.listed:
        held.listed = True
        arrays = prompt_of(state, top_k)
        flat = top_k > 0 and state.obj.return_flat_raw_top_logprobs
        [(_, first_id, text)] = _triples(tokenizer, np.zeros(1), np.array(held.prompt.first_id))
        state.input_token_logprobs.append((None, first_id, text))
        state.input_top_logprobs.append(None)
        state.input_token_ids_logprobs.append(None)
        extend("input", arrays, top_k > 0 and not flat)
        if flat:
            values = finite(arrays["top_logprobs"])
            state.input_top_logprobs_scheduler_flat = values, arrays["top_ids"], 1
    if held.records:
        arrays = output_from(state, len(state.output_token_logprobs))
        flat = top_k > 0 and state.obj.return_flat_raw_output_top_logprobs
        extend("output", arrays, top_k > 0 and not flat)
        if flat:
            state.output_top_logprobs_val.extend(finite(arrays["top_logprobs"]).tolist())
            state.output_top_logprobs_idx.extend(arrays["top_ids"].tolist())
    return tables


def trim_echo(meta_info: dict[str, Any], state: ReqState) -> None:
    """Drop what the completions route asked SGLang for only to get the prompt's entries."""
    if state.obj.sampling_params.get("max_new_tokens") == 0:
        meta_info["output_token_logprobs"], meta_info["output_top_logprobs"] = [], []
        meta_info["output_token_logprobs_length"] = 0
    if state.obj.ext_route.hides_top:
        for name in "input_top_logprobs", "output_top_logprobs":
            meta_info[name] = [row and [] for row in meta_info.get(name, ())]
