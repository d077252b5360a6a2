"""Conversations as data sets store them, in the form that a scoring call takes."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from sglang_ext.api.scoring import Messages, is_messages

_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "function_call": "assistant", "observation": "tool",
}  # fmt: skip
_TURN_KEYS = {"content", "value", "tool_calls"}
_IMAGE_MARK = "<image>"
_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["']""", re.DOTALL)


def decoded(value: Any, name: str) -> Any:
    """Return the value of a column that may hold JSON as text, whole or member by member."""
    try:
        if isinstance(value, list):
            return [json.loads(part) if isinstance(part, str) else part for part in value]
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{name}: is text that is not JSON: {error}") from None


def in_cell(value: Any, name: str) -> Any:
    """Return the messages that a text spells, as JSON or as pandas does, or else the value."""
    if not isinstance(value, str) or not _MESSAGES.match(value):
        return value
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = parse(value)
            is_chat = is_messages(found) and all(turn.keys() & _TURN_KEYS for turn in found)
            return found if is_chat else value
    raise ValueError(f"{name}: looks like chat messages, but is not valid JSON")


def as_messages(value: Any) -> Messages | None:
    """Return the value as chat messages, or None if it is something else, such as text."""
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    return list(map(_message, value)) if is_messages(value) else None


def _message(stored: dict[str, Any]) -> dict[str, Any]:
    role = str(stored.get("role", stored.get("from"))).lower()
    message = {key: value for key, value in stored.items() if key not in ("from", "value")}
    message["role"] = _ROLES.get(role, role)
    if role == "function_call":
        calls = decoded(stored.get("value", message.pop("content", None)), role)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    elif "value" in stored:
        message["content"] = stored["value"]
    return message


def has_question(value: Any) -> bool:
    """Return whether the value is a whole conversation, and not only an answer or a text."""
    return is_messages(value) and value[0]["role"] != "assistant"


def text_of(message: dict[str, Any]) -> str:
    """Return a message's content, for a person to read."""
    if parts := _parts(message):
        return "".join("[image]" if _is_image(part) else part.get("text", "") for part in parts)
    return str(message.get("content") or "")


def with_images(messages: Messages, images: list[Any]) -> Messages:
    """Return the messages with every image as an `image_url` part. `images` fill empty places.

    A place is an empty image part, or else `<image>` in a text, or else the first user turn.
    """
    if images and not any(_is_image(part) for message in messages for part in _parts(message)):
        messages = _with_places(messages, len(images))
    unused = list(images)

    def filled(part: Any) -> Any:
        if not _is_image(part):
            return part
        own = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
        if isinstance(own, dict) and "url" in own:
            return {"type": "image_url", "image_url": dict(own)}
        if own is None and not unused:
            raise ValueError("the messages have more places for an image than the row has images")
        return {"type": "image_url", "image_url": {"url": own or unused.pop(0)}}

    messages = [m | {"content": [*map(filled, _parts(m))]} if _parts(m) else m for m in messages]
    if unused:
        raise ValueError("the row has more images than its messages have places for")
    return messages


def _with_places(messages: Messages, count: int) -> Messages:
    def text_parts(message: dict[str, Any]) -> list[Any]:
        return _parts(message) or [{"type": "text", "text": message.get("content") or ""}]

    placed = list(messages)
    for index, message in enumerate(messages):
        if isinstance(text := message.get("content"), str) and _IMAGE_MARK in text:
            parts: list[Any] = []
            for piece in text.split(_IMAGE_MARK):
                parts += [{"type": "image"}, *[{"type": "text", "text": piece}] * bool(piece)]
            placed[index] = message | {"content": parts[1:]}
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if placed == messages and users:
        first = messages[users[0]]
        placed[users[0]] = first | {"content": [{"type": "image"}] * count + text_parts(first)}
    return placed


def _parts(message: dict[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")
