"""Results as a table, for a person to read."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from tqdm import tqdm

from sglang_ext.cli.jsonl import open_stdout
from sglang_ext.cli.lines import Line
from sglang_ext.client import Score

_TEXT_WIDTH = 60


def perplexity(logprob: float, tokens: int) -> float:
    loss = -logprob / tokens
    return math.exp(loss) if loss < 700 else math.inf


class Writer:
    """Writes to standard output."""

    file: IO[bytes]

    def open(self, stack: ExitStack) -> None:
        self.file, self.header = stack.enter_context(open_stdout()), True

    def write(self, lines: Sequence[Line], results: Sequence[Score]) -> None:
        rows = [f"{'tokens':>6} {'logprob':>10} {'perplexity':>11}  text"] * self.header
        self.header = False
        for line, result in zip(lines, results, strict=True):
            tokens, total = len(result.token_ids), result.sum_logprob
            figures = f"{tokens:6} {total:10.2f} {perplexity(total, tokens):11.2f}"
            rows.append(f"{figures}  {_shown(line.item['continuation'])}")
        self.file.write("".join(f"{row}\n" for row in rows).encode())
        with tqdm.external_write_mode():
            self.file.flush()

    def finish(self) -> None:
        """Every row is in its place already."""


def _shown(value: object) -> str:
    """One line, in which no character can steer the terminal."""
    text = str(value)
    text = text if len(text) <= _TEXT_WIDTH else text[: _TEXT_WIDTH - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
