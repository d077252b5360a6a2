"""The tokenizer manager, as a request comes in."""

from dataclasses import replace
from typing import Any

from sglang_ext.api import params
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.io_struct import REQUEST_KEY
from sglang_ext.srt.managers.tokenizer.req_state import Asked
from sglang_ext.srt.managers.tokenizer.request import candidate_rows, message, router, validation
from sglang_ext.srt.managers.tokenizer.scoring.score_service import Scorer


def attach_scorer(
    original: Original,
    templates: Any,
    tokenizer_manager: TokenizerManager,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(templates, tokenizer_manager, *args, **kwargs)
    tokenizer_manager.ext_scorer = Scorer(tokenizer_manager, templates)


def normalize(original: Original, obj: GenerateReqInput) -> None:
    router.add_keys(obj, router.take_keys(obj))
    original(obj)
    validation.check_batch_lengths(obj)
    candidate_rows.check_batch(obj)


def pick(original: Original, batch: GenerateReqInput, index: int) -> GenerateReqInput:
    """Like SGLang's own fields, a batch's origin is one for all prompts, or a list."""
    obj, origin = original(batch, index), batch.ext_origin
    obj.ext_origin = origin[index] if isinstance(origin, list) else origin
    if listed := obj.ext_origin.candidates:
        obj.ext_origin = replace(origin, candidates=listed._replace(lists=listed.lists[index]))
    return obj


def validate(
    original: Original, manager: TokenizerManager, obj: Any, input_ids: Any, **kwargs: Any
) -> None:
    if isinstance(obj, GenerateReqInput):
        validation.check_fields(obj, manager.model_config.vocab_size)
        if obj.ext_origin.item is not None:
            # SGLang would keep room to generate, or truncate. The scheduler checks the length.
            input_ids = input_ids[:1]
    original(manager, obj, input_ids, **kwargs)


def tokenized(
    original: Original,
    manager: TokenizerManager,
    obj: Any,
    input_text: str | None,
    input_ids: Any,
    input_embeds: Any = None,
    mm_inputs: Any = None,
    token_type_ids: Any = None,
) -> Any:
    """The server's default keys are merged by now. Parse ours, once, into our message."""
    if isinstance(obj, GenerateReqInput) and (complete := obj.ext_origin.complete):
        input_ids = complete(obj, input_ids, mm_inputs)
        if token_type_ids is not None:
            token_type_ids = token_type_ids + [0] * (len(input_ids) - len(token_type_ids))
    request = original(manager, obj, input_text, input_ids, input_embeds, mm_inputs, token_type_ids)
    if not isinstance(obj, GenerateReqInput):
        return request
    custom, origin = request.sampling_params.custom_params, obj.ext_origin
    keys = origin.params or params.parse(custom)
    validation.check_request(obj, request, keys, manager.model_config)
    rows = candidate_rows.resolve(obj, request, manager.model_config)
    if keys is not params.DEFAULTS or request.return_logprob or origin.budget_tokens:
        asked = message.build(keys, origin, rows, request, manager)
        obj.ext_asked = Asked(keys, asked, rows)
        request.sampling_params.custom_params = (custom or {}) | {REQUEST_KEY: asked.encode()}
    return request
