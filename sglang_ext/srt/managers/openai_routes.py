"""SGLang's OpenAI routes: our keys in their bodies, and an echoed prompt's logprobs."""

import asyncio
from typing import Any, Self

from fastapi import Request
from pydantic import field_validator, model_validator
from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

from sglang_ext import params
from sglang_ext.srt.managers import routed
from sglang_ext.srt.managers.items import ItemEncoder


class CompletionRequest(protocol.CompletionRequest):
    """SGLang's, which may also ask for no tokens if it echoes the prompt."""

    @field_validator("max_tokens")
    @classmethod
    def validate_max_tokens_positive(cls, value: int | None) -> int | None:
        return value

    @model_validator(mode="after")
    def _generates_or_echoes(self) -> Self:
        if self.max_tokens is not None and self.max_tokens < (0 if self.echo else 1):
            raise ValueError("max_tokens must be positive, or 0 with echo")
        return self


async def completions(request: CompletionRequest, raw_request: Request) -> Any:
    return await http_server.openai_v1_completions(request, raw_request)


async def adapt(request: Any, body: dict[str, Any], encoder: ItemEncoder) -> None:
    """Move our keys from the top level of `body`, where pydantic drops them, to `custom_params`."""
    carried, is_chat = routed.take_keys(request), isinstance(request, ChatCompletionRequest)
    custom = routed.merged(request.custom_params, carried)
    for key in params.PUBLIC_KEYS & body.keys():
        if body[key] is not None and custom.get(key) is None:
            custom[key] = body[key]
        elif body[key] is not None and custom[key] != body[key]:
            raise ValueError(f"{key} has one value at the top level and another in custom_params")
    if is_chat and any(keys.get("negative_messages") is not None for keys in (body, carried)):
        await _encode_messages(request, custom, encoder)
    options = params.parse(custom)
    for name in "logprob_arrays", "return_unmask_steps":
        if getattr(options, name) and not getattr(request, "return_meta_info", False):
            raise ValueError(
                f"the result of {name} comes back in meta_info: use /generate, or the chat route "
                "with return_meta_info"
            )
    if options.logprob_arrays:
        custom["_ext_for_chat"] = True
    if is_chat and options.thinking_token_budget >= 0 and request.continue_final_message:
        custom["_ext_continued"] = True
    if not is_chat and request.echo and request.logprobs is not None:
        # SGLang leaves the prompt out unless at least one alternative is asked for.
        custom |= {"_ext_for_echo": True, "_ext_hide_top": request.logprobs == 0}
        request.logprobs = request.logprobs or 1
    request.custom_params = custom or request.custom_params


async def _encode_messages(request: Any, custom: dict[str, Any], encoder: ItemEncoder) -> None:
    messages = custom.pop("negative_messages")
    if custom.get("negative_prompt") is not None or custom.get("negative_prompt_ids") is not None:
        raise ValueError(
            "give at most one of negative_prompt, negative_prompt_ids and negative_messages"
        )
    if not isinstance(messages, list) or not messages:
        raise ValueError("negative_messages: must be a list of chat messages")
    try:
        ids = await asyncio.to_thread(encoder.context, messages, request)
    except ValueError as error:
        raise ValueError(f"negative_messages: {error}") from error
    custom["negative_prompt_ids"] = ids.tolist()
