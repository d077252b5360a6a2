"""Results on standard output: JSON Lines, or a table for a person to read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from tqdm import tqdm

from sglang_ext.api.scoring import is_messages
from sglang_ext.data.read.messages import text_of
from sglang_ext.data.results import token_count
from sglang_ext.data.rows import Row
from sglang_ext.data.write import jsonl
from sglang_ext.data.write.writer import Record, Writer, perplexity

_TEXT_WIDTH = 60


class Terminal(Writer):
    def __init__(self, as_table: bool, error_field: str | None, stack: ExitStack) -> None:
        self.as_table, self.error_field = as_table, error_field
        # A copy, since an Engine's own printing is turned away from descriptor 1.
        self.file = stack.enter_context(os.fdopen(os.dup(1), "wb"))

    def begin(self, record: Record) -> None:
        if self.as_table:
            self.file.write(f"{'tokens':>6} {'logprob':>10} {'perplexity':>11}  text\n".encode())

    def write(self, rows: Sequence[Row]) -> None:
        if self.as_table:
            self.file.writelines(line.encode() for row in rows for line in _table_lines(row))
        else:
            self.file.writelines(jsonl.line(row, self.error_field) for row in rows)
        with tqdm.external_write_mode():
            self.file.flush()


def _table_lines(row: Row) -> Iterator[str]:
    if row.error:
        yield f"{'':29}  {_shown(row.failure)}\n"
    for name, result in row.results.items():
        if choices := row.items[name].get("choices"):
            yield from map(_line, result.num_tokens, result.sum_logprobs, choices)
        else:
            scored = row.items[name]["continuation"]
            text = text_of(scored[-1]) if is_messages(scored) else scored
            yield _line(token_count(result), result.sum_logprob, text)


def _line(tokens: int, total: float, text: object) -> str:
    return f"{tokens:6} {total:10.2f} {perplexity(total, tokens):11.2f}  {_shown(text)}\n"


def _shown(value: object) -> str:
    """Return one line, in which no character can steer the terminal."""
    text = str(value)
    text = text if len(text) <= _TEXT_WIDTH else text[: _TEXT_WIDTH - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
