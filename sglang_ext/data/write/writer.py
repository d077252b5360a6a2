"""`Writer`: all that takes scored rows, be it a file, a terminal, a page or a summary."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from sglang_ext.data.read import Input
from sglang_ext.data.results import token_count
from sglang_ext.data.rows import Fields, Row

Record = dict[str, Any]  # of a run: what scored its results, and how


class Writer:
    """A run calls `begin`, `write` for each call's rows, and `finish`."""

    def begin(self, record: Record) -> None:
        """Start the output. No file is changed before this, which waits for the first result."""

    def write(self, rows: Sequence[Row]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """End a run that went well."""


class FileWriter(Writer):
    """A writer whose output can be read back, and so resumed."""

    place: Path  # where the rows are until the run ends
    replaces: bool  # whether finishing replaces an earlier output

    def preview(self, calls: Iterator[list[Row]]) -> None:
        """Raise ValueError if the format cannot hold these rows."""

    def stored_record(self) -> Record | None:
        """Return the record of an earlier run, if there is one."""

    def stored_rows(self) -> Iterator[Any]:
        """Yield the rows of an earlier run, which `begin` then keeps."""
        raise NotImplementedError

    def as_stored(self, row: Row) -> Fields:
        """Return the row's own fields as `stored_rows` would give them."""
        return row.fields

    def check_next(self, row: Row | None) -> None:
        """Raise ValueError if what follows the stored rows is not a beginning of this row."""


class Totals(Writer):
    """The summary of a run, which `str` gives."""

    rows = skipped = items = tokens = 0
    why = "as empty"  # or under --skip-errors, for errors

    def write(self, rows: Sequence[Row]) -> None:
        results = [result for row in rows for result in row.results.values()]
        self.rows, self.items = self.rows + len(rows), self.items + len(results)
        self.skipped += sum(row.error is not None for row in rows)
        self.tokens += sum(map(token_count, results))
        self.add(results)

    def add(self, results: list[Any]) -> None:
        raise NotImplementedError


class ScoreTotals(Totals):
    greedy, logprob = 0, 0.0

    def __init__(self, source: Input) -> None:
        self.has_choices = source.layout.has_choices
        self.why = "for errors" if source.skip_errors else self.why

    def add(self, results: list[Any]) -> None:
        if self.has_choices:
            self.logprob += sum(float(result.sum_logprobs.sum()) for result in results)
        else:
            self.greedy += sum(result.is_greedy for result in results)
            self.logprob += sum(result.sum_logprob for result in results)

    def counts(self) -> dict[str, Any]:
        names = "rows", "skipped", "items", "tokens", "greedy", "logprob"
        return {name: getattr(self, name) for name in names}

    def merge(self, counts: dict[str, Any]) -> None:
        vars(self).update({name: own + counts[name] for name, own in self.counts().items()})

    def as_json(self) -> str:
        summary = {"items": self.items, "tokens": self.tokens, "sum_logprob": self.logprob}
        loss = perplexity(self.logprob, self.tokens) if self.tokens else None
        return orjson.dumps(summary | {"perplexity": loss, "skipped": self.skipped}).decode()

    def __str__(self) -> str:
        parts = [f"{self.items} items, {self.tokens} tokens"]
        if self.items and not self.has_choices:
            parts += [
                f"perplexity {perplexity(self.logprob, self.tokens):.3f} per token",
                f"greedy accuracy {self.greedy / self.items:.4f} ({self.greedy} of {self.items})",
            ]
        if self.skipped:
            parts.append(f"{self.skipped} of {self.rows} rows skipped {self.why}")
        return ", ".join(parts)


def perplexity(logprob: float, tokens: int) -> float:
    loss = -logprob / tokens
    return math.exp(loss) if loss < 700 else math.inf
