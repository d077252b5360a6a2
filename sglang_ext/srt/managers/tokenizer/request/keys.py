"""Our keys, gathered from each place of a request where a client may have put them.

SGLang's router drops `custom_params` from `/generate` and from chat, but keeps `session_params`,
and `metadata` on the chat and Responses routes.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from fastapi import Request

from sglang_ext.api.params import MISPLACED_MESSAGES, PUBLIC_KEYS
from sglang_ext.srt.compat.api import GenerateReqInput
from sglang_ext.srt.managers.tokenizer.chats import ChatOptions
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder

Keys = dict[str, Any]
_TEXT_KEYS = "negative_prompt", "thinking_start", "thinking_end", "thinking_close"


def body_of(connection: Request | None) -> dict[str, Any]:
    """Return the body that FastAPI has parsed. A caller from within the process has none."""
    body = getattr(connection, "_json", None)
    return body if isinstance(body, dict) else {}


def merge(custom: object, places: Mapping[str, Keys]) -> Keys:
    """Return `custom_params` with the keys of other places. Two values for a key are an error."""
    if not isinstance(custom, dict | None):
        raise ValueError("custom_params must be an object")
    keys = dict(custom or {})
    sources = dict.fromkeys(keys, "in custom_params")
    for place, given in places.items():
        for key, value in given.items():
            if keys.get(key) is None:
                keys[key], sources[key] = value, place
            elif value is not None and value != keys[key]:
                name = key if key in PUBLIC_KEYS else ascii(key)
                raise ValueError(f"{name} has one value {place} and another {sources[key]}")
    return keys


def take_from_session(request: Any) -> Keys:
    """Remove `session_params.custom_params` from a request, and return it."""
    session = request.session_params
    if not isinstance(session, dict) or "custom_params" not in session:
        return {}
    keys = session.pop("custom_params")
    request.session_params = session or None
    if not isinstance(keys, dict | None):
        raise ValueError("session_params.custom_params must be an object")
    return keys or {}


def add(request: GenerateReqInput, place: str, keys: Keys) -> None:
    if keys:
        request.sampling_params = given = request.sampling_params or {}
        for sampling in given if isinstance(given, list) else [given]:
            sampling["custom_params"] = merge(sampling.get("custom_params"), {place: keys})


def gather(
    custom: object, connection: Request | None, encoder: ItemEncoder, chat: ChatOptions | None
) -> Keys:
    """Return `custom` with our keys from the body, which SGLang would drop.

    `chat` is None on a route that takes no messages.
    """
    body = body_of(connection)
    session = body.get("session_params")
    places = {
        "in custom_params": body.get("custom_params"),
        "in session_params": isinstance(session, dict) and session.get("custom_params"),
        "in metadata": {key: _from_text(key, x) for key, x in ours(body.get("metadata")).items()},
        "at the top level": body,
        "in chat_template_kwargs": body.get("chat_template_kwargs"),
    }
    keys = merge(custom, {place: ours(given) for place, given in places.items()})
    if (messages := keys.get("negative_messages")) is None:
        return keys
    if chat is None:  # SGLang 1.0 would refuse them before `parse_keys`, and not by name
        raise ValueError(MISPLACED_MESSAGES)
    if keys.get("negative_prompt") is not None or keys.get("negative_prompt_ids") is not None:
        raise ValueError(
            "give at most one of negative_prompt, negative_prompt_ids and negative_messages"
        )
    try:
        if not isinstance(messages, list) or not messages:
            raise ValueError("must be a list of chat messages")
        keys["negative_prompt_ids"] = encoder.prompt(keys.pop("negative_messages"), chat).tolist()
    except ValueError as error:
        raise ValueError(f"negative_messages: {error}") from error
    return keys


def _from_text(key: str, value: object) -> object:
    """OpenAI's clients send only texts in `metadata`, so there "256" is 256."""
    if isinstance(value, str) and key not in _TEXT_KEYS:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def ours(given: object) -> Keys:
    """Return our keys among the fields of an object, less the nulls."""
    fields = given if isinstance(given, dict) else {}
    return {key: fields[key] for key in PUBLIC_KEYS & fields.keys() if fields[key] is not None}
