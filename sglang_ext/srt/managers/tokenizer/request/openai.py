"""SGLang's OpenAI and Anthropic routes: our keys in their bodies, and an echoed prompt."""

from dataclasses import replace
from typing import Any, Self

from fastapi import Request
from pydantic import field_validator, model_validator

from sglang_ext.api import params
from sglang_ext.api.params import PUBLIC_KEYS, THINKING_KEYS
from sglang_ext.srt.compat import api
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.req_state import Origin
from sglang_ext.srt.managers.tokenizer.request import router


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


def body_of(connection: Request | None) -> dict[str, Any]:
    """FastAPI has parsed the body by now. A caller from within the process has none."""
    body = getattr(connection, "_json", None)
    return body if isinstance(body, dict) else {}


def noted(connection: Request | None, name: str) -> Any:
    """What an earlier hook left on this connection, or None."""
    return getattr(getattr(connection, "state", None), name, None)


def with_keys(
    custom: object, body: dict[str, Any], encoder: ItemEncoder, chat: ChatOptions | None
) -> dict[str, Any]:
    """`custom`, and our keys from each place of `body` where SGLang drops them.

    `chat` is None on a route that takes no messages.
    """
    keys, session = router.merged(custom, {}), body.get("session_params")
    places = {
        "in custom_params": body.get("custom_params"),
        "in session_params": isinstance(session, dict) and session.get("custom_params"),
        "at the top level": body,
        "in chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    sources = dict.fromkeys(keys, "in custom_params")
    for place, given in places.items():
        if not isinstance(given, dict):
            continue
        for key in (key for key in PUBLIC_KEYS & given.keys() if given[key] is not None):
            if keys.get(key) is None:
                keys[key], sources[key] = given[key], place
            elif given[key] != keys[key]:
                raise ValueError(f"{key} has one value {place} and another {sources[key]}")
    if keys.get("negative_messages") is not None:
        if chat is None:
            raise ValueError("negative_messages belongs at the top level of a chat request")
        _encode_messages(keys, encoder, chat)
    return keys


def adapt(request: Any, connection: Request | None, encoder: ItemEncoder) -> Origin:
    """Prepare a chat or completion request, before SGLang converts it."""
    is_chat = isinstance(request, api.ChatCompletionRequest)
    chat = ChatOptions(request.tools, request.chat_template_kwargs) if is_chat else None
    custom = router.merged(request.custom_params, router.take_keys(request))
    custom = with_keys(custom, body_of(connection), encoder, chat)
    if request.stream:  # Anthropic's status is sent before the prompt is tokenized
        params.parse(custom)
    request.custom_params = custom or request.custom_params
    hint = noted(connection, "ext_budget_tokens")
    origin = Origin(
        openai=True,
        has_meta_info=getattr(request, "return_meta_info", False),
        completes=not is_chat,
        chat=request if is_chat else None,
        budget_tokens=hint,
        closes=count_closes(custom, hint, connection, encoder.manager),
    )
    if not is_chat and request.echo and request.logprobs is not None:
        origin = replace(origin, echoes=True, hides_top=request.logprobs == 0)
        # SGLang leaves the prompt out unless at least one alternative is asked for.
        request.logprobs = request.logprobs or 1
    return origin


def count_closes(
    custom: dict[str, Any], hint: int | None, connection: Request | None, manager: Any
) -> dict[int, int] | None:
    """Where the route will find each choice's forced closes, if the request can have any."""
    keys = custom or (manager.preferred_sampling_params or {}).get("custom_params") or ()
    if connection is None or (hint is None and THINKING_KEYS.isdisjoint(keys)):
        return None
    connection.state.ext_closes = {}
    return connection.state.ext_closes


def _encode_messages(keys: dict[str, Any], encoder: ItemEncoder, chat: ChatOptions) -> None:
    messages = keys.pop("negative_messages")
    if keys.get("negative_prompt") is not None or keys.get("negative_prompt_ids") is not None:
        raise ValueError(
            "give at most one of negative_prompt, negative_prompt_ids and negative_messages"
        )
    if not isinstance(messages, list) or not messages:
        raise ValueError("negative_messages: must be a list of chat messages")
    try:
        ids = encoder.prompt(messages, chat)
    except ValueError as error:
        raise ValueError(f"negative_messages: {error}") from error
    keys["negative_prompt_ids"] = ids.tolist()
