"""Which columns of a row are scored, after which context, and under which names."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sglang_ext.data.read import templates
from sglang_ext.data.read.messages import as_messages, has_question, in_cell
from sglang_ext.data.rows import Fields

PAIR, CHATS = ("chosen", "rejected"), ("messages", "conversations")
_COLUMNS = "text", "continuation", *PAIR, "completion", *CHATS
_CONTEXTS, _QUESTIONS = ("context", "prompt"), ("question", "instruction", "input", "query")
_OTHERS = (
    "system", "image", "images", "image_data", "candidate_ids", "negative_context", "tools",
    "chat_template_kwargs",
)  # fmt: skip
_BLANK: tuple[Any, ...] = None, "", []


class Choice(NamedTuple):
    scored: Sequence[str]  # the columns
    context: str | None
    is_answer: bool  # to a prompt, and not a continuation of any text

    @property
    def columns(self) -> Sequence[str]:
        return [self.context, *self.scored] if self.context else self.scored


@dataclass(frozen=True)
class Layout:
    """The command's options for columns, under the names of its flags."""

    field: tuple[str, ...] = ()
    context_field: str | None = None  # "" is no context
    score_field: str = "score"
    scored_turns: str | None = None
    template: str | None = None  # its text, or the name of its file
    chat: bool = False
    choices: tuple[str, ...] | None = None  # or one text, with commas between them
    choices_field: str | None = None

    def __post_init__(self) -> None:
        """Check the options, and bring each into one form."""
        field = [self.field] if isinstance(self.field, str) else self.field or ()
        forms: dict[str, Any] = {"field": tuple(dict.fromkeys(field))}
        if not self.score_field:
            raise ValueError("--score-field must not be empty")
        if sum(map(bool, (self.field, self.choices is not None, self.choices_field))) > 1:
            raise ValueError("give at most one of --field, --choices and --choices-field")
        if self.template is not None:
            if self.context_field:
                raise ValueError("give at most one of --template and --context-field")
            forms |= {"template": templates.source_of(self.template), "context_field": ""}
        if (choices := self.choices) is not None:
            listed = next(csv.reader([choices]), []) if isinstance(choices, str) else choices
            forms["choices"] = tuple(checked_choices(list(listed), "--choices"))
        vars(self).update(forms)

    @property
    def has_choices(self) -> bool:
        return bool(self.choices or self.choices_field)

    @property
    def columns(self) -> Sequence[str]:
        """The columns of which a header must name one. A line of plain text becomes the first."""
        if not self.has_choices:
            return self.field or _COLUMNS
        read = templates.columns_in(self.template) if self.template else ()
        given = self.context_field, "text", self.choices_field, *read, *_CONTEXTS, *_QUESTIONS
        return list(dict.fromkeys(filter(None, given)))

    @property
    def error_field(self) -> str:
        return f"{self.score_field}_error"

    @property
    def _given(self) -> tuple[str, ...]:
        return *self.field, self.context_field or "", self.choices_field or ""

    def reads(self, name: str) -> bool:
        """Return whether a column of this name can change what is scored."""
        return name.casefold() in _spellings(self._given)

    def known(self, row: Fields) -> Fields:
        """Return the row with the names that we know in our letter case, and None for NaN."""
        names = _renamed(tuple(row), self._given)
        return {name: x if x == x else None for name, x in zip(names, row.values(), strict=True)}

    def choose(self, row: Fields) -> Choice:
        """Return the columns to score. An empty cell or a null counts only if no other does."""
        if self.has_choices:
            choice: Choice | None = self._with_choices(row)
        else:
            choice = self._choose(row, _BLANK) or self._choose(row, ())
        if not choice:
            wanted = " and ".join(f'"{name}"' for name in self.field) or (
                '"continuation" or "text", "chosen" and "rejected", "prompt" and "completion", or '
                '"messages"'
            )
            found = f"; --field can name one of: {', '.join(row)}" if row else ""
            raise ValueError(f"expected an object with {wanted}{found}")
        if self.context_field and self.context_field not in row:
            raise ValueError(f'has no "{self.context_field}" for --context-field')
        return choice

    def results(self, scored: Sequence[str]) -> list[str]:
        """Return the name of each scored column's result."""
        if self.has_choices:
            return [f"choice_{self.score_field}"]
        if len(scored) < 2:
            return [self.score_field]
        return [f"{name}_{self.score_field}" for name in scored]

    def _with_choices(self, row: Fields) -> Choice:
        scored = [self.choices_field or "--choices"]
        if self.choices_field and self.choices_field not in row:
            raise ValueError(f'has no "{self.choices_field}" for --choices-field')
        if self.context_field is not None:
            return Choice(scored, self.context_field or None, True)
        if not (context := _context(row, scored, [_CONTEXTS, _QUESTIONS, CHATS, ["text"]])):
            raise ValueError(
                "has no context for its choices: give --template, or name one of these with "
                f"--context-field: {', '.join(row)}"
            )
        return Choice(scored, context, True)

    def _choose(self, row: Fields, blank: tuple[Any, ...]) -> Choice | None:
        def first(*names: str) -> str | None:
            return next((name for name in names if name in row and row[name] not in blank), None)

        if self.field:
            is_answer = len(self.field) > 1
            return self._after(row, self.field, is_answer) if row.keys() >= {*self.field} else None
        if name := first("continuation", "text"):
            return self._after(row, [name], False)
        if first(*PAIR) and all(name in row for name in PAIR):
            return self._after(row, PAIR, True)
        if first("completion") and (self.context_field is not None or row.keys() & _CONTEXTS):
            return self._after(row, ["completion"], True)
        return self._after(row, [name], True) if (name := first(*CHATS)) else None

    def _after(self, row: Fields, scored: Sequence[str], is_answer: bool) -> Choice:
        """Choose the context."""
        if self.context_field is not None:
            return Choice(scored, self.context_field or None, is_answer)
        groups: list[Sequence[str]] = [["context"]] if "text" in scored else [_CONTEXTS]
        if (is_answer or self.chat) and not has_question(
            as_messages(in_cell(row[scored[0]], scored[0]))
        ):
            groups += [["conversations"], _QUESTIONS]
        elif scored[0] in CHATS:
            groups = []
        return Choice(scored, _context(row, scored, groups), is_answer)


def _context(row: Fields, scored: Sequence[str], groups: list[Sequence[str]]) -> str | None:
    """Return a column of the first group that has one. Of two, neither is dropped unasked."""
    for group in groups:
        found = [name for name in group if row.get(name) not in _BLANK and name not in scored]
        if found[1:] and any(row[name] != row[found[0]] for name in found):
            raise ValueError(
                f'has both "{found[0]}" and "{found[1]}": join them with --template, or choose '
                "one with --context-field"
            )
        if found:
            return found[0]
    return None


def checked_choices(choices: Any, name: str) -> list[str]:
    if not (isinstance(choices, list) and choices and all(type(x) is str and x for x in choices)):
        raise ValueError(f"{name}: must be a list of texts, none of them empty")
    return choices


def _spellings(given: tuple[str, ...]) -> dict[str, str]:
    return {x.casefold(): x for x in (*_COLUMNS, *_CONTEXTS, *_QUESTIONS, *_OTHERS, *given)}


@lru_cache(maxsize=256)
def _renamed(names: tuple[str, ...], given: tuple[str, ...]) -> list[str]:
    """A name in another letter case becomes ours, unless the row has ours too."""
    ours = _spellings(given)
    renamed = [ours.get(name.casefold(), name) for name in names]
    renamed = [old if new in names else new for old, new in zip(names, renamed, strict=True)]
    for new in (new for new in set(renamed) if renamed.count(new) > 1):
        raise ValueError(f'has two columns that differ from "{new}" only by letter case')
    return renamed
