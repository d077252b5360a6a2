"""The input of `sglang-ext score`, as one stream of rows with their items."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_ext.cli import images, readers
from sglang_ext.cli.conversations import as_messages, has_question
from sglang_ext.cli.layouts import Choice, Fields, Layout
from sglang_ext.cli.sources import Source
from sglang_ext.client import Score


@dataclass(eq=False)
class Line:
    name: str  # "line 3", or "a.csv, row 3"
    fields: Fields  # the user's own, which the output repeats
    items: dict[str, Fields]  # by the name of the result
    error: str | None = None  # why it cannot be scored
    ends_run: bool = False  # the rest of its file cannot be read either
    folder: str = ""
    types: dict[str, Any] | None = None  # of Parquet's columns
    columns: Sequence[str] = ()  # those that its items came from
    results: dict[str, Score] = field(default_factory=dict)
    # For the page: the whole sequence of each conversation, and its scored positions.
    sequences: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def failure(self) -> ValueError:
        return ValueError(f"{self.name}: {self.error}" if self.name else self.error)


class Input:
    def __init__(self, sources: list[Source], reading: readers.Reading, layout: Layout) -> None:
        self.sources, self.reading, self.layout = sources, reading, layout
        self.results = [layout.score_field]  # a row that has no layout gets those of the last
        self.warned: set[str] = set()

    def read(self, sources: list[Source] | None = None) -> Iterator[Line]:
        """Errors come as lines, so that the rows before them can still be scored."""
        for source in self.sources if sources is None else sources:
            prefix = f"{source.name}, " if len(self.sources) > 1 else ""
            try:
                folder = source.folder
                for row in readers.rows(source, self.reading):
                    line = self.line(
                        row._replace(name=prefix + row.name) if prefix else row, folder
                    )
                    yield line if line.error else _with_images_checked(line)
            except (ValueError, OSError) as error:
                yield Line(source.name if prefix else "", {}, {}, str(error), ends_run=True)
                return

    def line(self, row: readers.Row, folder: str = "") -> Line:
        fields = row.fields if isinstance(row.fields, dict) else {}
        line = Line(row.name, fields, {}, row.error, folder=folder, types=row.types)
        try:
            if not row.error:
                # Parquet has null where a row, or a message in it, lacks a field.
                given = {k: without_nulls(v) for k, v in fields.items()} if row.types else fields
                choice = self.layout.choose(given)
                self.results = self.layout.results(choice)
                line.columns = [c for c in (choice.context, *choice.scored) if c and c in fields]
                line.items = self.layout.items(given, choice)
                self._warn(given, choice)
        except ValueError as error:
            line.error = str(error)
        line.items = line.items or {name: {} for name in self.results}
        self._drop_earlier_results(line)
        return line

    def _drop_earlier_results(self, line: Line) -> None:
        if line.fields.keys().isdisjoint(line.items):
            return
        taken = [name for name in line.items if not _is_replaceable(line.fields.get(name))]
        if taken and line.error:
            line.items = {name: item for name, item in line.items.items() if name not in taken}
        elif taken:
            line.error = f'the result would replace its own "{taken[0]}": see --score-field'
            line.ends_run = True
        if line.fields.keys() & line.items:
            dropped = *line.items, self.layout.error_field
            line.fields = {key: value for key, value in line.fields.items() if key not in dropped}

    def _warn(self, row: Fields, choice: Choice) -> None:
        if not (choice.is_answer or self.layout.fields):
            return
        answer = as_messages(row[choice.scored[0]])
        if row.get(choice.context or "") or (answer and has_question(answer)):
            return
        asks = ("prompt", "question", "instruction") if choice.is_answer else ("prompt",)
        for name in asks:
            if row.get(name) and name not in (*choice.scored, *self.warned):
                self.warned.add(name)
                print(
                    f'warning: "{name}" is not used; --context-field {name} would put it first',
                    file=sys.stderr,
                )


def _is_replaceable(value: object) -> bool:
    return value is None or (
        isinstance(value, dict) and ("sum_logprob" in value or "top1_agrees" in value)
    )


def _with_images_checked(line: Line) -> Line:
    try:
        for item in line.items.values():
            for image in images.listed(item):
                images.check(image, line.folder)
    except ValueError as error:
        line.error = str(error)
    return line


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(part) for part in value]
    return value
