"""Checks of a generation request, made before the scheduler sees it."""

from typing import Any

import msgspec
import numpy as np

from sglang_ext.api.limits import MAX_VALUES
from sglang_ext.api.params import Params, check_ids
from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizedGenerateReqInput
from sglang_ext.srt.managers.tokenizer.req_state import Rows
from sglang_ext.srt.managers.tokenizer.request.candidate_rows import ROWS

_decode_custom = msgspec.msgpack.Decoder(dict[str, api.CustomParamValue]).decode


def check_batch_lengths(request: GenerateReqInput) -> None:
    """SGLang would answer 500 to a list that is shorter than its batch."""
    names = "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"
    for name in () if request.is_single else names:
        if (length := len(getattr(request, name))) < request.batch_size:
            raise ValueError(f"{name} has {length} values, for {request.batch_size} prompts")


def check_fields(request: GenerateReqInput, vocab_size: int) -> None:
    """SGLang passes these on unchecked, and a bad one would stop the scheduler."""
    if not isinstance(request.return_logprob, int):
        raise ValueError("return_logprob must be true or false")
    if not request.return_logprob:  # SGLang reads neither then, whatever they are
        request.top_logprobs_num, request.logprob_start_len = 0, -1
    elif (listed := len(request.token_ids_logprob or ())) > vocab_size:
        raise ValueError(f"token_ids_logprob has {listed} ids, and the limit is {vocab_size}")
    for name, low, high in ("top_logprobs_num", 0, vocab_size), ("logprob_start_len", -1, 2**31):
        value = getattr(request, name)
        if not isinstance(value, int | np.integer) or not low <= value <= high:
            raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!a}")
        setattr(request, name, int(value))
    request.return_logprob = bool(request.return_logprob)
    if not isinstance(request.sampling_params.get("custom_params"), dict | None):
        raise ValueError("custom_params must be an object")


def check_request(
    obj: GenerateReqInput, request: TokenizedGenerateReqInput, params: Params, config: Any
) -> None:
    """`request` is `obj`, tokenized, and `config` is the model's."""
    if not api.envs.SGLANG_USE_PICKLE_IPC.get():
        _check_custom_params(request.sampling_params.custom_params)
    _check_prompt(request, config.vocab_size)
    if request.return_logprob:
        _check_size(request, config.context_len)
    if vllm := obj.ext_route.vllm:
        _check_values("prompt_logprobs asks", vllm.top_k, len(request.input_ids or ()) - 1)
    _check_params(params, obj, request)


def _check_custom_params(custom: dict[str, Any] | None) -> None:
    """Over msgpack, the scheduler would stop on a value that it cannot decode."""
    for key, value in (custom or {}).items():
        try:
            _decode_custom(msgspec.msgpack.encode({key: value}))
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError):
            raise ValueError(
                f"custom_params[{key!a}] must be a number, a text, a flat list or a flat object"
            ) from None


def _check_prompt(request: TokenizedGenerateReqInput, vocab_size: int) -> None:
    """Only plain token prompts are checked: the others may be empty or hold placeholders."""
    others = request.input_embeds, request.mm_inputs, request.positional_embed_overrides
    if request.need_wait_for_mm_inputs or any(other is not None for other in others):
        return
    if not request.input_ids and request.session_params is None:
        raise ValueError("the prompt is empty")
    check_ids(np.asarray(request.input_ids), vocab_size, "input_ids")


def _check_params(
    params: Params, obj: GenerateReqInput, request: TokenizedGenerateReqInput
) -> None:
    for name in "logprob_arrays", "return_unmask_steps":
        if getattr(params, name) and not obj.ext_route.has_meta_info:
            raise ValueError(
                f"the result of {name} comes back in meta_info: use /generate, or the chat route "
                "with return_meta_info"
            )
    if not params.logprob_arrays:
        if params.prompt_temperature != 1 and not request.return_logprob:
            raise ValueError("prompt_temperature needs return_logprob, or prompt_logprobs")
        for name in "return_entropy", "return_ranks":
            if getattr(params, name):
                raise ValueError(f"{name} needs logprob_arrays")
        return
    if not request.return_logprob:
        raise ValueError("logprob_arrays needs return_logprob (logprobs, on the chat route)")
    flat = obj.return_flat_raw_top_logprobs or obj.return_flat_raw_output_top_logprobs
    if flat and not obj.ext_route.openai:
        raise ValueError("logprob_arrays cannot be combined with return_flat_raw_top_logprobs")


def _check_size(request: TokenizedGenerateReqInput, window: int) -> None:
    start, prompt = request.logprob_start_len, len(request.input_ids or ())
    if (tokens := request.sampling_params.max_new_tokens) is None:
        tokens = window - prompt
    tokens += max(0, prompt - start) if start >= 0 else 0
    width = request.top_logprobs_num + len(request.token_ids_logprob or ())
    _check_values("top_logprobs_num and token_ids_logprob ask", width, tokens)


def _check_values(who_asks: str, width: int, tokens: int) -> None:
    if tokens * width > MAX_VALUES:
        raise ValueError(
            f"{who_asks} for {width} values at each of {tokens} tokens, and the limit is "
            f"{MAX_VALUES} values"
        )


def needs_sglangs_logprobs(request: TokenizedGenerateReqInput, rows: Rows | None) -> str | None:
    """Return the field, if any, under which SGLang reads other logprobs than ours."""
    fields = {
        "beam_width": (request.sampling_params.beam_width or 1) > 1,
        "multi_item_delimiter_indices": request.multi_item_delimiter_indices is not None,
        "token_indices_to_pool": request.token_indices_to_pool is not None,
        f"such uneven {ROWS}": rows is None and getattr(request, ROWS, None) is not None,
        **api.own_logprob_fields(request),
    }
    return next((name for name, used in fields.items() if used), None)
