"""SGLang's OpenAI routes: our keys in their bodies, and an echoed prompt's logprobs."""

from typing import Any, Self

from fastapi import Request
from pydantic import field_validator, model_validator

from sglang_ext.params import PUBLIC_KEYS
from sglang_ext.srt.compat import api
from sglang_ext.srt.managers.tokenizer import router
from sglang_ext.srt.managers.tokenizer.req_state import Origin
from sglang_ext.srt.managers.tokenizer.score_inputs import ItemEncoder


class CompletionRequest(api.CompletionRequest):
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
    return await api.http_server.openai_v1_completions(request, raw_request)


def adapt(request: Any, body: dict[str, Any], encoder: ItemEncoder) -> Origin:
    """Move our keys from the top level of `body`, where pydantic drops them, to `custom_params`."""
    carried, is_chat = router.take_keys(request), isinstance(request, api.ChatCompletionRequest)
    custom = router.merged(request.custom_params, carried)
    for key in PUBLIC_KEYS & body.keys():
        if body[key] is not None and custom.get(key) is None:
            custom[key] = body[key]
        elif body[key] is not None and custom[key] != body[key]:
            raise ValueError(f"{key} has one value at the top level and another in custom_params")
    if any(keys.get("negative_messages") is not None for keys in (body, carried)):
        if not is_chat:
            raise ValueError("negative_messages belongs at the top level of a chat request")
        _encode_messages(request, custom, encoder)
    request.custom_params = custom or request.custom_params
    if is_chat:
        continues = bool(request.continue_final_message)
        return Origin(openai=True, has_meta_info=request.return_meta_info, continues_turn=continues)
    origin = Origin(openai=True, has_meta_info=getattr(request, "return_meta_info", False))
    if request.echo and request.logprobs is not None:
        origin = origin._replace(echoes=True, hides_top=request.logprobs == 0)
        # SGLang leaves the prompt out unless at least one alternative is asked for.
        request.logprobs = request.logprobs or 1
    return origin


def _encode_messages(request: Any, custom: dict[str, Any], encoder: ItemEncoder) -> None:
    messages = custom.pop("negative_messages")
    if custom.get("negative_prompt") is not None or custom.get("negative_prompt_ids") is not None:
        raise ValueError(
            "give at most one of negative_prompt, negative_prompt_ids and negative_messages"
        )
    if not isinstance(messages, list) or not messages:
        raise ValueError("negative_messages: must be a list of chat messages")
    try:
        ids = encoder.prompt(messages, request)
    except ValueError as error:
        raise ValueError(f"negative_messages: {error}") from error
    custom["negative_prompt_ids"] = ids.tolist()
