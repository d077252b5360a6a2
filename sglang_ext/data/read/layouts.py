"""Which columns of a row are scored, and the items that they make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang_ext.api.errors import ItemError
from sglang_ext.api.scoring import Messages, is_messages, parse_item
from sglang_ext.data.read.messages import as_messages, decoded, has_question, with_images
from sglang_ext.data.rows import Fields

_PAIR = "chosen", "rejected"
_CHATS = "messages", "conversations"
_COLUMNS = "text", "continuation", *_PAIR, "completion", *_CHATS
_CHAT_EXTRAS = "candidate_ids", "tools", "chat_template_kwargs"


class Choice(NamedTuple):
    scored: Sequence[str]  # the columns
    context: str | None
    is_answer: bool  # to a prompt, and not a continuation of any text


@dataclass(frozen=True)
class Layout:
    """The command's options for columns, under the names of its flags."""

    field: Sequence[str] = ()
    context_field: str | None = None
    score_field: str = "score"
    scored_turns: str | None = None

    @property
    def columns(self) -> Sequence[str]:
        """The columns that may be scored."""
        return self.field or _COLUMNS

    @property
    def error_field(self) -> str:
        return f"{self.score_field}_error"

    def choose(self, row: Fields) -> Choice:
        """Return the columns to score. An empty cell or a null counts only if no other does."""
        if not (choice := self._choose(row, (None, "")) or self._choose(row, ())):
            wanted = " and ".join(f'"{name}"' for name in self.field) or (
                '"continuation" or "text", "chosen" and "rejected", "prompt" and "completion", or '
                '"messages"'
            )
            found = f"; --field can name one of: {', '.join(row)}" if row else ""
            raise ValueError(f"expected an object with {wanted}{found}")
        if self.context_field and self.context_field not in row:
            raise ValueError(f'has no "{self.context_field}" for --context-field')
        return choice._replace(context=self.context_field) if self.context_field else choice

    def _choose(self, row: Fields, empty: tuple[Any, ...]) -> Choice | None:
        def first(*names: str) -> str | None:
            for name in names:
                if name in row and row[name] not in empty and name not in self.field:
                    return name
            return None

        if self.field:
            is_answer = len(self.field) > 1
            context = first("context", "prompt") if is_answer else first("context")
            return Choice(self.field, context, is_answer) if row.keys() >= {*self.field} else None
        if name := first("continuation", "text"):
            return Choice([name], "context", False)
        if first(*_PAIR) and all(name in row for name in _PAIR):
            return Choice(_PAIR, first("prompt", "context", "conversations"), True)
        if first("completion") and ("prompt" in row or self.context_field):
            return Choice(["completion"], "prompt", True)
        return Choice([name], None, True) if (name := first(*_CHATS)) else None

    def results(self, choice: Choice) -> list[str]:
        """Return the name of each scored column's result."""
        if len(choice.scored) == 1:
            return [self.score_field]
        return [f"{name}_{self.score_field}" for name in choice.scored]

    def items(self, row: Fields, choice: Choice) -> dict[str, Fields]:
        """Return the row's items by the name of their result, checked as a server would."""
        items = {}
        for result, name in zip(self.results(choice), choice.scored, strict=True):
            items[result] = item = self._item(row, name, choice)
            try:
                parse_item(item | {"image_data": None} if "image_data" in item else item)
            except ItemError as error:
                raise ValueError(f"{name}: {error}" if len(choice.scored) > 1 else error) from None
        return items

    def warnings(self, row: Fields, choice: Choice) -> Iterator[str]:
        """Yield a sentence for each column that looks like a context, and is not used."""
        if not (choice.is_answer or self.field):
            return
        context, answer = _value(row, choice.context), as_messages(_value(row, choice.scored[0]))
        if not (context or (answer and has_question(answer))):
            for name in ("prompt", "question", "instruction") if choice.is_answer else ["prompt"]:
                if row.get(name) and name not in choice.scored:
                    yield f'"{name}" is not used; --context-field {name} would put it first'
        is_used = answer or as_messages(context) or "system" in (choice.context, *choice.scored)
        if _system_turn(row, []) and not is_used:
            yield '"system" is not used, since the row holds texts and not messages'

    def _item(self, row: Fields, name: str, choice: Choice) -> Fields:
        context, value = _value(row, choice.context), _value(row, name)
        if value is None:
            raise ValueError(f"{name}: must be text, token ids or messages, and is null")
        before, after = as_messages(context), as_messages(value)
        if name in _CHATS and not self.field and not after:
            raise ValueError(f"{name}: must be chat messages")
        images = _listed(row.get("image_data"))
        if after or choice.is_answer:
            images = images or _listed(row.get("images")) or _listed(row.get("image"))
        opens_turn = before and before[-1]["role"] != "assistant"  # else a text continues that turn
        if opens_turn and choice.is_answer and isinstance(value, str):
            after = [{"role": "assistant", "content": value}]
        if after:
            context, value = self._conversation(row, name, choice, before or context, after, images)
        elif before:
            context = with_images(_system_turn(row, before) + before, images)
        item = ({} if context is None else {"context": context}) | {"continuation": value}
        if images and not (before or after):
            item["image_data"] = images
        for key in _CHAT_EXTRAS if before or after else ["candidate_ids"]:
            if row.get(key) not in (None, "") and (extra := decoded(row[key], key)) is not None:
                item[key] = extra
        if name != "negative_context" and row.get("negative_context") is not None:
            item["negative_context"] = row["negative_context"]
        return item

    def _conversation(
        self, row: Fields, name: str, choice: Choice, prompt: Any, own: Messages, images: list[Any]
    ) -> tuple[Messages | None, Messages]:
        """Return the context and the continuation, as messages."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] * bool(prompt and not has_question(own))
        if prompt not in (None, []) and not is_messages(prompt):
            raise ValueError(f"{name}: messages need a context of messages or text")
        before: Messages = prompt or []
        if before and own[: len(before)] == before:
            own = own[len(before) :]
        messages, first = before + own, len(before)
        if not before and name in _PAIR and choice.is_answer and self.scored_turns is None:
            turns = [index for index, turn in enumerate(own) if turn["role"] == "assistant"]
            first = max(turns, default=0)
        system = _system_turn(row, messages)
        messages, first = with_images(system + messages, images), first + len(system)
        return messages[:first] or None, messages[first:]


def _system_turn(row: Fields, messages: Messages) -> Messages:
    """Return the turn that the column `system` puts before the messages, if they have none."""
    content, has_own = row.get("system"), messages and messages[0]["role"] == "system"
    is_given = content and isinstance(content, str | list)  # pandas writes NaN where there is none
    return [{"role": "system", "content": content}] if is_given and not has_own else []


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
