"""Checks of a generation request, made before the scheduler sees it."""

from typing import Any

import msgspec
import numpy as np
from sglang.srt.managers.io_struct import GenerateReqInput, TokenizedGenerateReqInput
from sglang.srt.sampling.sampling_params import CustomParamValue

from sglang_ext.params import Params, check_ids
from sglang_ext.protocol import MAX_VALUES

_decode_custom = msgspec.msgpack.Decoder(dict[str, CustomParamValue]).decode


def check_batch_lengths(request: GenerateReqInput) -> None:
    """SGLang would answer 500 to a list that is shorter than its batch."""
    names = "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"
    for name in () if request.is_single else names:
        if (length := len(getattr(request, name))) < request.batch_size:
            raise ValueError(f"{name} has {length} values, for {request.batch_size} prompts")


def check_logprob_fields(request: GenerateReqInput, vocab_size: int) -> None:
    """SGLang passes these on unchecked, and a bad one would stop the scheduler."""
    if not isinstance(request.return_logprob, int):
        raise ValueError("return_logprob must be true or false")
    for name, low, high in ("top_logprobs_num", 0, vocab_size), ("logprob_start_len", -1, 2**31):
        value = getattr(request, name)
        if not isinstance(value, int | np.integer) or not low <= value <= high:
            raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!a}")
        setattr(request, name, int(value))
    request.return_logprob = bool(request.return_logprob)


def check_custom_params(custom: dict[str, Any] | None, params: Params) -> None:
    """The scheduler would stop on a value that it cannot decode."""
    if marks := params.model_fields_set & {"understood", "alone", "thought"}:
        raise ValueError(f"_ext_{min(marks)} is private to sglang-ext")
    for key, value in (custom or {}).items():
        try:
            _decode_custom(msgspec.msgpack.encode({key: value}))
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError):
            raise ValueError(
                f"custom_params[{key!a}] must be a number, a text, a flat list or a flat object"
            ) from None


def check_prompt(request: TokenizedGenerateReqInput, vocab_size: int) -> None:
    """Only plain token prompts are checked: the others may be empty or hold placeholders."""
    others = request.input_embeds, request.mm_inputs, request.positional_embed_overrides
    if any(other is not None for other in others):
        return
    if not request.input_ids and request.session_params is None:
        raise ValueError("the prompt is empty")
    check_ids(np.asarray(request.input_ids), vocab_size, "input_ids")


def check_params(params: Params, request: TokenizedGenerateReqInput, vocab_size: int) -> None:
    if request.return_logprob:
        _check_size(request)
    if params.logprob_arrays and not request.return_logprob:
        raise ValueError("logprob_arrays needs return_logprob (logprobs, on the chat route)")
    for name, asked in {
        "prompt_temperature": params.prompt_temperature != 1,
        "return_entropy": params.return_entropy,
        "return_ranks": params.return_ranks,
        "_ext_last_token": params.last_token is not None,
    }.items():
        if asked and not params.logprob_arrays:
            raise ValueError(f"{name} needs logprob_arrays")
    if params.logprob_arrays and (conflict := unserved_option(request)):
        raise ValueError(f"logprob_arrays cannot be combined with {conflict}")
    if params.last_token is None:
        if params.candidate_ids is not None:
            raise ValueError("_ext_candidate_ids needs _ext_last_token")
        return

    scored = len(request.input_ids or ()) - request.logprob_start_len
    plain = request.session_params is None and request.mm_inputs is None
    if (
        request.sampling_params.max_new_tokens != 0
        or request.logprob_start_len < 0
        or scored < 1
        or not plain
    ):
        raise ValueError("_ext_last_token needs a plain prompt to score, and max_new_tokens of 0")
    if params.last_token >= vocab_size:
        raise ValueError(f"_ext_last_token is outside the vocabulary, 0 to {vocab_size - 1}")
    if params.candidate_ids is not None:
        check_ids(params.candidate_ids, vocab_size, "_ext_candidate_ids")
        if not params.candidate_ids.size or params.candidate_ids.size % scored:
            raise ValueError(f"_ext_candidate_ids must hold equally many ids for {scored} tokens")


def _check_size(request: TokenizedGenerateReqInput) -> None:
    start, tokens = request.logprob_start_len, request.sampling_params.max_new_tokens or 0
    tokens += max(0, len(request.input_ids or ()) - start) if start >= 0 else 0
    width = request.top_logprobs_num + len(request.token_ids_logprob or ())
    if tokens * width > MAX_VALUES:
        raise ValueError(
            f"top_logprobs_num and token_ids_logprob ask for {width} values at each of {tokens} "
            f"tokens, and the limit is {MAX_VALUES} values"
        )


def unserved_option(request: TokenizedGenerateReqInput) -> str | None:
    """The option, if any, under which SGLang reads logprobs at other positions than ours."""
    if (request.sampling_params.beam_width or 1) > 1:
        return "beam_width"
    for name in "multi_item_delimiter_indices", "token_indices_to_pool":
        if getattr(request, name) is not None:
            return name
    return None
