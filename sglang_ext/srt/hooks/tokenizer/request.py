"""The tokenizer manager, as a request comes in."""

from dataclasses import replace
from typing import Any

from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager
from sglang_ext.srt.hooks import Original
from sglang_ext.srt.managers.io_struct import REQUEST_KEY
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.request import candidate_rows, keys, message, validation
from sglang_ext.srt.managers.tokenizer.scoring.service import ScoringService


def attach_scorer(
    original: Original, templates: Any, tokenizer_manager: Any, *args: Any, **kwargs: Any
) -> None:
    original(templates, tokenizer_manager, *args, **kwargs)
    tokenizer_manager.ext_encoder = ItemEncoder(tokenizer_manager, templates)
    tokenizer_manager.ext_scorer = ScoringService(tokenizer_manager, templates)


def normalize(original: Original, obj: GenerateReqInput) -> None:
    keys.add(obj, "in session_params", keys.take_from_session(obj))
    original(obj)
    validation.check_batch_lengths(obj)
    candidate_rows.check_batch(obj)


def pick(original: Original, batch: GenerateReqInput, index: int) -> GenerateReqInput:
    obj = original(batch, index)
    obj.ext_route, obj.ext_prompt = batch.ext_route, batch.ext_prompt and batch.ext_prompt[index]
    if listed := batch.ext_route.candidates:
        own = listed._replace(lists=listed.lists[index])
        obj.ext_route = replace(batch.ext_route, candidates=own)
    return obj


def validate(
    original: Original, manager: TokenizerManager, obj: Any, input_ids: Any, **kwargs: Any
) -> None:
    if isinstance(obj, GenerateReqInput):
        validation.check_fields(obj, manager.model_config.vocab_size)
        if obj.ext_prompt:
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
    if prompt := getattr(obj, "ext_prompt", None):
        if prompt.expand:
            prompt.expand(prompt, input_ids, mm_inputs)
            input_ids = prompt.ids.tolist()
            if token_type_ids is not None:
                token_type_ids = token_type_ids + [0] * (len(input_ids) - len(token_type_ids))
        obj.logprob_start_len = prompt.message.logprobs.start
    request = original(manager, obj, input_text, input_ids, input_embeds, mm_inputs, token_type_ids)
    if isinstance(obj, GenerateReqInput) and (parsed := message.parse(obj, request, manager)):
        obj.ext_keys, custom = parsed, request.sampling_params.custom_params or {}
        request.sampling_params.custom_params = custom | {REQUEST_KEY: parsed.message.encode()}
    return request
