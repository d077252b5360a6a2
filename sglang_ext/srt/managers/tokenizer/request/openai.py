"""SGLang's OpenAI and Anthropic routes, before they convert a request."""

from typing import Any, Self

from fastapi import Request
from pydantic import field_validator, model_validator

from sglang_ext.api import params
from sglang_ext.api.params import THINKING_KEYS
from sglang_ext.srt.compat import api
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.req_state import RouteInfo, route_of
from sglang_ext.srt.managers.tokenizer.request import keys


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


def adapt(request: Any, connection: Request | None, manager: api.TokenizerManager) -> RouteInfo:
    """Put our keys into a chat or completion request, and return what its reply will need."""
    info, is_chat = route_of(connection), isinstance(request, api.ChatCompletionRequest)
    chat = ChatOptions(request.tools, request.chat_template_kwargs) if is_chat else None
    session = {"in session_params": keys.take_from_session(request)}
    custom = keys.merge(request.custom_params, session)
    custom = keys.gather(custom, connection, manager.ext_encoder, chat)
    if request.stream:  # Anthropic's status is sent before the prompt is tokenized
        params.parse_keys(custom)
    request.custom_params = custom or request.custom_params
    info.openai, info.has_meta_info = True, getattr(request, "return_meta_info", False)
    info.completes, info.chat = not is_chat, request if is_chat else None
    expect_closes(info, custom, manager)
    if not is_chat and request.echo and request.logprobs is not None:
        info.echoes, info.hides_top = True, request.logprobs == 0
        # SGLang leaves the prompt out unless at least one alternative is asked for.
        request.logprobs = request.logprobs or 1
    return info


def expect_closes(info: RouteInfo, custom: keys.Keys, manager: api.TokenizerManager) -> None:
    """Have the forced closes counted, if the request can have any."""
    given = custom or (manager.preferred_sampling_params or {}).get("custom_params") or ()
    if info.budget_tokens is not None or not THINKING_KEYS.isdisjoint(given):
        info.closes = {}
