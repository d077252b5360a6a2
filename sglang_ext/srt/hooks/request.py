"""The tokenizer manager, as a request comes in."""

from typing import Any

from fastapi import Request
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from sglang_ext import params
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers import http, validation
from sglang_ext.srt.managers.endpoint import Scorer


def attach_scorer(
    original: Original,
    templates: Any,
    tokenizer_manager: TokenizerManager,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(templates, tokenizer_manager, *args, **kwargs)
    tokenizer_manager.ext_scorer = Scorer(tokenizer_manager, templates)


async def handle_openai(original: Original, route: Any, request: Any, raw_request: Request) -> Any:
    if isinstance(request, CompletionRequest | ChatCompletionRequest):
        # FastAPI has parsed the body by now. A caller from within the process has none.
        body = getattr(raw_request, "_json", {})
        try:
            http.lift_keys(request, body)
        except ValueError as error:
            return route.create_error_response(str(error))
    return await original(route, request, raw_request)


def validate(original: Original, manager: TokenizerManager, obj: Any, input_ids: Any) -> None:
    if isinstance(obj, GenerateReqInput):
        validation.check_logprob_fields(obj, manager.model_config.vocab_size)
        custom = obj.sampling_params.get("custom_params")
        if custom is not None and not isinstance(custom, dict):
            raise ValueError("custom_params must be an object")
        if custom and custom.get("_ext_last_token") is not None and input_ids:
            # SGLang would keep room to generate, or truncate. The scheduler checks the length.
            input_ids = input_ids[:1]
    original(manager, obj, input_ids)


def tokenized(
    original: Original, manager: TokenizerManager, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    request = original(manager, obj, *args, **kwargs)
    if isinstance(obj, GenerateReqInput):
        sampling, vocab_size = request.sampling_params, manager.model_config.vocab_size
        obj.ext = params.parse(sampling.custom_params)
        validation.check_prompt(request, vocab_size)
        validation.check_params(obj.ext, request, vocab_size)
        flat = obj.return_flat_raw_top_logprobs or obj.return_flat_raw_output_top_logprobs
        if flat and obj.ext.logprob_arrays and not obj.ext.for_chat:
            raise ValueError("logprob_arrays cannot be combined with return_flat_raw_top_logprobs")
        understood = bool(request.return_logprob) and not validation.unserved_option(request)
        if understood or obj.ext.understood:
            marks = {"_ext_understood": understood, "_ext_alone": sampling.custom_params is None}
            sampling.custom_params = (sampling.custom_params or {}) | marks
    return request
