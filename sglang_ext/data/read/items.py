"""A row's columns as the items of a scoring call."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from sglang_ext.api.errors import ItemError
from sglang_ext.api.scoring import Messages, is_messages, parse_item
from sglang_ext.data.read.layouts import CHATS, PAIR, Choice, Layout, checked_choices
from sglang_ext.data.read.messages import as_messages, decoded, has_question, in_cell, with_images
from sglang_ext.data.rows import Fields

_CHAT_EXTRAS = "candidate_ids", "tools", "chat_template_kwargs"
_PLAIN_START, _SURROGATE = re.compile(r"\s*[^\s[]"), re.compile("[\ud800-\udfff]")


def items(
    row: Fields, choice: Choice, layout: Layout, written: str | None = None
) -> dict[str, Fields]:
    """Return the row's items by the name of their result, checked as a server would.

    `written` is the template's context. An item with choices has a list as its `choices`.
    """
    context, choices = written or _value(row, choice.context), None
    if layout.template is not None and not layout.chat:
        row = row | {"system": None}  # the template says where that goes
    if layout.chat and not is_messages(context):
        if not (context and isinstance(context, str)):
            raise ValueError("--chat needs a context of text: give --template or --context-field")
        context = [{"role": "user", "content": context}]
    if layout.has_choices:
        [name] = choice.scored
        cell = row.get(name)
        cell = _list_in(cell) if isinstance(cell, str) else cell
        choices = checked_choices(list(layout.choices) if layout.choices else cell, name)
    values = ["".join(choices)] if choices else [_value(row, name) for name in choice.scored]
    for name, value in zip(choice.scored, values, strict=True):
        if value is None:
            raise ValueError(f"{name}: must be text, token ids or messages, and is null")
        if name in CHATS and value and not layout.field and not is_messages(value):
            raise ValueError(f"{name}: must be chat messages")
    is_pair = set(choice.scored) == set(PAIR) and layout.context_field != ""
    has_prompt = context and not (isinstance(context, str) and has_question(values[0]))
    if is_pair and not has_prompt and not (layout.scored_turns and is_messages(values[0])):
        context, values = _shared_start(*values) or (context, values)
    found = {}
    results, ends_turn = layout.results(choice.scored), not (layout.chat or choices)
    for result, name, value in zip(results, choice.scored, values, strict=True):
        found[result] = item = _item(row, name, choice.is_answer, ends_turn, context, value)
        try:
            parse_item(item | {"image_data": None} if "image_data" in item else item)
        except ItemError as error:
            raise ValueError(f"{name}: {error}" if len(values) > 1 else error) from None
        if choices:
            item["choices"] = choices
            del item["continuation"]
    return found


def _list_in(cell: str) -> Any:
    """Return the list that a cell spells, as JSON or as pandas does."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy leaves out the commas, and Python would join such texts into one.
        return found if len(found := ast.literal_eval(cell)) > 1 else None


def of_plain_text(row: Fields, layout: Layout) -> tuple[Sequence[str], dict[str, Fields]] | None:
    """Return the columns and the items of a row whose cells are plain text, in a tenth of the time.

    All such rows with the same columns are read alike, so `items` has to read only one.
    """
    if not (pattern := _pattern(tuple(row), layout)):
        return None
    read, columns, sources = pattern
    for text in map(row.get, read):
        is_text = type(text) is str and (text.isascii() or not _SURROGATE.search(text))
        if not (is_text and _PLAIN_START.match(text)):  # type: ignore[arg-type]
            return None
    return columns, {name: {k: row[x] for k, x in item.items()} for name, item in sources.items()}


@lru_cache(maxsize=256)
def _pattern(names: tuple[str, ...], layout: Layout) -> Any:
    """Return the columns that count, those that are used, and the column of each item's fields."""
    if layout.template or layout.chat or layout.has_choices:
        return None
    sample = {name: f"any {name}" for name in names}
    try:
        choice = layout.choose(known := layout.known(sample))
        found, column = items(known, choice, layout), {text: name for name, text in sample.items()}
        sources = {name: {k: column[x] for k, x in item.items()} for name, item in found.items()}
    except (ValueError, KeyError, TypeError):  # the cells are refused, or are not taken as they are
        return None
    return list(filter(layout.reads, names)), choice.columns, sources


def _shared_start(one: Any, other: Any) -> tuple[Any, list[Any]] | None:
    """Return what two answers begin with, which TRL takes for their prompt, and their rests."""
    if type(one) is not type(other) or not isinstance(one, str | list):
        return None
    differ = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    length = next(differ, None)
    if length is None:  # one begins with all of the other, and must keep something to score
        length = min(len(one), len(other)) - 1
    elif one[length - 1 : length] == " ":
        length -= 1
    return (one[:length], [one[length:], other[length:]]) if length > 0 else None


def _item(
    row: Fields, name: str, is_answer: bool, ends_turn: bool, context: Any, value: Any
) -> Fields:
    is_plain = name == "system" or (name == "text" and ends_turn)
    system = None if is_plain else row.get("system")
    if system and isinstance(context, str | None) and isinstance(value, str) and context != system:
        context = [{"role": "user", "content": context}] if context else [_system(system)]
    has_turns = is_messages(context)
    images = _listed(row.get("image_data"))
    if is_answer or not ends_turn or is_messages(value):
        images = images or _listed(row.get("images")) or _listed(row.get("image"))
    # After an assistant's turn, a text continues that turn.
    if (
        has_turns
        and context[-1]["role"] != "assistant"
        and is_answer
        and ends_turn
        and value
        and type(value) is str
    ):
        value = [{"role": "assistant", "content": value}]
    if is_messages(value):
        context, value = _conversation(name, context, value, system, images)
    elif has_turns:
        context = with_images(_with_system(system, context), images)
    item = ({} if context is None else {"context": context}) | {"continuation": value}
    is_chat = has_turns or is_messages(value)
    if images and not is_chat:
        item["image_data"] = images
    for key in _CHAT_EXTRAS if is_chat else ["candidate_ids"]:
        if row.get(key) not in (None, "") and (extra := decoded(row[key], key)) is not None:
            item[key] = extra
    if name != "negative_context" and row.get("negative_context") is not None:
        item["negative_context"] = _value(row, "negative_context")
    return item


def _conversation(
    name: str, prompt: Any, own: Messages, system: Any, images: list[Any]
) -> tuple[Messages | None, Messages]:
    """Return the context and the continuation, as messages."""
    if isinstance(prompt, str):  # a whole conversation has its prompt in it
        prompt = [{"role": "user", "content": prompt}] * bool(prompt and not has_question(own))
    if prompt not in (None, []) and not is_messages(prompt):
        raise ValueError(f"{name}: messages need a context of messages or text")
    before: Messages = prompt or []
    if before and own[: len(before)] == before:
        own = own[len(before) :]
    messages = with_images(_with_system(system, before + own), images)
    first = len(messages) - len(own)
    return messages[:first] or None, messages[first:]


def _with_system(content: Any, messages: Messages) -> Messages:
    """Put the column `system` before the messages, unless they have a system turn."""
    return (
        [_system(content), *messages] if content and messages[0]["role"] != "system" else messages
    )


def _system(content: Any) -> Fields:
    return {"role": "system", "content": content}


def _value(row: Fields, name: str | None) -> Any:
    """Return a column's text or ids, or its messages in whatever way they are stored."""
    value = row.get(name) if name else None
    if isinstance(value, str):
        value = value if name == "text" else in_cell(value, str(name))
    elif isinstance(value, list) and value and isinstance(value[0], str):
        value = decoded(value, str(name))
    return value if isinstance(value, str) else as_messages(value) or value


def _listed(images: Any) -> list[Any]:
    if isinstance(images, str) and images.startswith("["):
        images = decoded(images, "images")
    return images if isinstance(images, list) else [images] if images else []
