"""Results as a table, for a person to read."""

import math
from collections.abc import Sequence

from tqdm import tqdm

from sglang_ext.api.scoring import is_messages
from sglang_ext.cli.conversations import text_of
from sglang_ext.cli.jsonl import Stream
from sglang_ext.cli.lines import Line
from sglang_ext.cli.record import Record

_TEXT_WIDTH = 60


def perplexity(logprob: float, tokens: int) -> float:
    loss = -logprob / tokens
    return math.exp(loss) if loss < 700 else math.inf


class Writer(Stream):
    def begin(self, record: Record) -> None:
        self.file.write(f"{'tokens':>6} {'logprob':>10} {'perplexity':>11}  text\n".encode())

    def write(self, lines: Sequence[Line]) -> None:
        rows = []
        for line in lines:
            if line.error:
                rows.append(f"{'':29}  {_shown(line.failure)}")
            for name, result in line.results.items():
                tokens, total = len(result.token_ids), result.sum_logprob
                figures = f"{tokens:6} {total:10.2f} {perplexity(total, tokens):11.2f}"
                if is_messages(scored := line.items[name]["continuation"]):
                    scored = text_of(scored[-1])
                rows.append(f"{figures}  {_shown(scored)}")
        self.file.write("".join(f"{row}\n" for row in rows).encode())
        with tqdm.external_write_mode():
            self.file.flush()


def _shown(value: object) -> str:
    """One line, in which no character can steer the terminal."""
    text = str(value)
    text = text if len(text) <= _TEXT_WIDTH else text[: _TEXT_WIDTH - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
