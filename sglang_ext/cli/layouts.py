"""What a row holds to be scored: its items, each under the name of its result."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import ValidationError

from sglang_ext.api.params import describe
from sglang_ext.api.scoring import Item, Messages
from sglang_ext.cli.conversations import as_messages, decoded, has_question, with_images

Fields = dict[str, Any]

_PAIR = "chosen", "rejected"
_CHATS = "messages", "conversations"
_COLUMNS = "continuation", "text", *_PAIR, "completion", *_CHATS
_EXTRAS = frozenset({"image_data", "images", "image", "candidate_ids", "negative_context"})
_SURROGATE = re.compile("[\ud800-\udfff]")


class Choice(NamedTuple):
    scored: Sequence[str]  # the columns
    context: str | None
    is_answer: bool  # to a prompt, and not a continuation of any text


@dataclass(frozen=True, eq=False)
class Layout:
    fields: Sequence[str] = ()
    context_field: str | None = None
    score_field: str = "score"
    scored_turns: str | None = None

    @property
    def columns(self) -> Sequence[str]:
        """Those that may be scored."""
        return self.fields or _COLUMNS

    @property
    def error_field(self) -> str:
        return f"{self.score_field}_error"

    def choose(self, row: Fields) -> Choice:
        """An empty cell or a null does not choose, unless nothing else does."""
        filled = frozenset([name for name, value in row.items() if value not in (None, "")])
        return self._chosen(filled, tuple(row))

    @functools.lru_cache(maxsize=64)  # noqa: B019  (a run has one layout)
    def _chosen(self, filled: frozenset[str], row: tuple[str, ...]) -> Choice:
        for present in filled, row:
            if choice := self._choose(present, row):
                if self.context_field and self.context_field not in row:
                    raise ValueError(f'has no "{self.context_field}" for --context-field')
                return choice._replace(context=self.context_field or choice.context)
        wanted = " and ".join(f'"{name}"' for name in self.fields) or (
            '"continuation" or "text", "chosen" and "rejected", "prompt" and "completion", or '
            '"messages"'
        )
        found = f"; --field can name one of: {', '.join(row)}" if row else ""
        raise ValueError(f"expected an object with {wanted}{found}")

    def _choose(self, present: Collection[str], row: Collection[str]) -> Choice | None:
        def first(*names: str) -> str | None:
            unscored = (name for name in names if name not in self.fields)
            return next((name for name in unscored if name in present), None)

        if len(self.fields) > 1:
            choice = Choice(self.fields, first("context", "prompt"), True)
            return choice if all(name in row for name in self.fields) else None
        if self.fields:
            return Choice(self.fields, first("context"), False) if self.fields[0] in row else None
        if name := first("continuation", "text"):
            return Choice([name], "context", False)
        if first(*_PAIR) and all(name in row for name in _PAIR):
            return Choice(_PAIR, first("prompt", "context", "conversations"), True)
        if first("completion") and ("prompt" in row or self.context_field):
            return Choice(["completion"], "prompt", True)
        return Choice([name], None, True) if (name := first(*_CHATS)) else None

    def results(self, choice: Choice) -> list[str]:
        if len(choice.scored) == 1:
            return [self.score_field]
        return [f"{name}_{self.score_field}" for name in choice.scored]

    def items(self, row: Fields, choice: Choice) -> dict[str, Fields]:
        items = {}
        for result, name in zip(self.results(choice), choice.scored, strict=True):
            if plain := _plain_item(row, name, choice):
                items[result] = plain
                continue
            items[result] = item = self._item(row, name, choice)
            try:
                Item.model_validate(item | {"image_data": None})
            except ValidationError as error:
                column = f"{name}: " if len(choice.scored) > 1 else ""
                raise ValueError(column + describe(error).removeprefix("the request: ")) from None
        return items

    def _item(self, row: Fields, name: str, choice: Choice) -> Fields:
        context, value = _value(row, choice.context), _value(row, name)
        if value is None:
            raise ValueError(f"{name}: must be text, token ids or messages, and is null")
        before, after = as_messages(context), as_messages(value)
        if name in _CHATS and not self.fields and not after:
            raise ValueError(f"{name}: must be chat messages")
        images = _listed(row.get("image_data"))
        if after or choice.is_answer:
            images = images or _listed(row.get("images")) or _listed(row.get("image"))
        opens_turn = before and before[-1]["role"] != "assistant"  # else a text continues that turn
        if opens_turn and choice.is_answer and isinstance(value, str):
            after = [{"role": "assistant", "content": value}]
        if after:
            item = self._conversation(row, name, choice, before or context, after, images)
        elif before:
            item = {"context": with_images(before, images), "continuation": value}
        else:
            item = {"context": context, "continuation": value, "image_data": images or None}
        extras = ["candidate_ids"] + ["tools", "chat_template_kwargs"] * bool(before or after)
        item |= {key: decoded(row[key], key) for key in extras if row.get(key) not in (None, "")}
        if name != "negative_context":
            item["negative_context"] = row.get("negative_context")
        return {key: value for key, value in item.items() if value is not None}

    def _conversation(
        self, row: Fields, name: str, choice: Choice, prompt: Any, own: Messages, images: list[Any]
    ) -> Fields:
        if not isinstance(prompt, str | list | None) or (
            isinstance(prompt, list) and prompt and not isinstance(prompt[0], dict)
        ):
            raise ValueError(f"{name}: messages need a context of messages or text")
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] * bool(prompt and not has_question(own))
        before: Messages = prompt or []
        if before and own[: len(before)] == before:
            own = own[len(before) :]
        messages, first = before + own, len(before)
        if not before and name in _PAIR and choice.is_answer and self.scored_turns is None:
            turns = [index for index, turn in enumerate(own) if turn["role"] == "assistant"]
            first = max(turns, default=0)
        if "conversations" in (name, choice.context) and messages[0]["role"] != "system":
            system = [{"role": "system", "content": row.get("system")}] * bool(row.get("system"))
            messages, first = system + messages, first + len(system)
        messages = with_images(messages, images)
        return {"context": messages[:first] or None, "continuation": messages[first:]}


def _plain_item(row: Fields, name: str, choice: Choice) -> Fields | None:
    """The commonest item, only texts, which needs none of the other checks."""
    if name in _CHATS or choice.context in _CHATS or not _EXTRAS.isdisjoint(row):
        return None
    context, text = row.get(choice.context) if choice.context else None, row.get(name)
    if not _is_text(text):
        return None
    if context is None:
        return {"continuation": text}
    return {"context": context, "continuation": text} if _is_text(context) else None


def _is_text(value: object) -> bool:
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def _value(row: Fields, name: str | None) -> Any:
    value = row.get(name) if name else None
    if name in _CHATS and isinstance(value, str) and value.lstrip().startswith("["):
        return decoded(value, name)
    is_encoded = isinstance(value, list) and value and isinstance(value[0], str)
    return decoded(value, name) if name and is_encoded else value


def _listed(images: Any) -> list[Any]:
    if isinstance(images, str) and images.startswith("["):
        images = decoded(images, "images")
    return images if isinstance(images, list) else [images] if images else []
