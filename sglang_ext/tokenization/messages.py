"""Messages as a template gets them: as they were given, unless it cannot write them so."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang_ext.tokenization.turns import Message, Render

_PROBE = '{"a":  "b"}'  # no template would spell an object so


def fitted(messages: list[Message], render: Render) -> list[Message]:
    """Return the messages with the fewest changes under which the template writes them rightly.

    Some templates take a tool call's arguments as text, and others only as an object. Some drop a
    call unless its content is null, and others fail on a null, or write it as "None".
    """
    as_text = _with_arguments(messages, lambda _: _PROBE)
    without_nulls = [_without_nulls(message) for message in messages]
    if as_text == messages == without_nulls:
        return messages
    forms = [lambda message: message, _without_nulls_but_content, _without_nulls]
    for parses, form in itertools.product((False, True), forms):
        with suppress(ValueError):
            given = _with_arguments(messages, json.loads) if parses else messages
            text = render(found := list(map(form, given)), False)
            if (
                not parses
                and as_text != messages
                and _PROBE not in render([*map(form, as_text)], False)
            ):
                continue
            if not _writes_none(text, given, render):
                return found
    return _with_arguments(without_nulls, json.loads)


def _writes_none(text: str, messages: list[Message], render: Render) -> bool:
    with suppress(ValueError):
        others = render(list(map(_without_nulls, messages)), False) if "None" in text else text
        return text.count("None") > others.count("None")
    return False


def _without_nulls(message: Message) -> Message:
    return _without_nulls_but_content(message) | {"content": message.get("content") or ""}


def _without_nulls_but_content(message: Message) -> Message:
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def _with_arguments(messages: list[Message], change: Callable[[str], Any]) -> list[Message]:
    """Return a copy, with `change` applied to the arguments that are text."""

    def changed(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
            return call
        try:
            return call | {
                "function": function | {"arguments": change(function["arguments"] or "{}")}
            }
        except json.JSONDecodeError as error:
            raise ValueError(
                f"this template needs a tool call's arguments in JSON: {error}"
            ) from None

    return [
        message | {"tool_calls": list(map(changed, calls))} if isinstance(calls, list) else message
        for message, calls in ((message, message.get("tool_calls")) for message in messages)
    ]
