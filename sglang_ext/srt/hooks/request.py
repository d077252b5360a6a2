"""The tokenizer manager, as a request comes in."""

from typing import Any

from fastapi import Request
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from sglang_ext import params
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers import http, openai_routes, routed, validation, writing
from sglang_ext.srt.managers.endpoint import Scorer
from sglang_ext.srt.managers.guidance import request as guidance
from sglang_ext.srt.managers.thinking import request as thinking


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
            await openai_routes.adapt(request, body, route.tokenizer_manager.ext_scorer.encoder)
        except ValueError as error:
            return route.create_error_response(str(error))
    return await original(route, request, raw_request)


async def handle_generate(original: Original, obj: GenerateReqInput, request: Request) -> Any:
    if (call := routed.scoring_call(obj)) is not None:
        return await http.answer(call, request)
    if obj.return_logprob and not obj.stream:
        return await writing.with_pieces(original(obj, request))
    return await original(obj, request)


def normalize(original: Original, obj: GenerateReqInput) -> None:
    routed.restore_keys(obj)
    original(obj)
    validation.check_batch_lengths(obj)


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
    if not isinstance(obj, GenerateReqInput):
        return request
    sampling, vocab_size = request.sampling_params, manager.model_config.vocab_size
    custom = sampling.custom_params
    obj.ext = options = params.parse(custom)
    obj.ext_in_pieces = writing.in_pieces.get() and not options.for_echo  # an echo edits its lists
    validation.check_custom_params(custom, options)
    validation.check_prompt(request, vocab_size)
    validation.check_params(options, request, vocab_size)
    flat = obj.return_flat_raw_top_logprobs or obj.return_flat_raw_output_top_logprobs
    if flat and options.logprob_arrays and not options.for_chat:
        raise ValueError("logprob_arrays cannot be combined with return_flat_raw_top_logprobs")
    if options is params.DEFAULTS and not request.return_logprob:
        return request

    keys: dict[str, Any] = {"_ext_understood": True, "_ext_alone": custom is None}
    keys |= guidance.resolve(options, request, manager.ext_scorer.encoder, vocab_size)
    if options.thinking_token_budget >= 0:
        thought = thinking.resolve(options, request, manager)
        obj.ext, keys["_ext_thought"] = options.model_copy(update={"thought": thought}), thought
    sampling.custom_params = (custom or {}) | keys
    return request
