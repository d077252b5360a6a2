"""`Output`: all that a run writes, and the rows that an earlier run has left for it to score."""

import asyncio
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from sglang_ext.api.errors import Code
from sglang_ext.api.limits import size
from sglang_ext.client import batching
from sglang_ext.client.client import Client
from sglang_ext.data.read import Input, files
from sglang_ext.data.rows import Row, without_nulls
from sglang_ext.data.write import jsonl, resume, staging
from sglang_ext.data.write.writer import FileWriter, Record, Totals, Writer


@dataclass(frozen=True)
class Writing:
    """The command's options for output, under the names of its flags."""

    output: str | None = None
    html: str | None = None
    resume: bool = False
    shard: tuple[int, int] | None = None  # this worker, and how many there are


class Output:
    """A run calls `remaining`, scores those rows, and gives them to `write`."""

    def __init__(
        self, writing: Writing, source: Input, blank: Any, totals: Totals, stack: ExitStack
    ) -> None:
        """`blank` is a result of the kind that the run gives."""
        for name in filter(None, (writing.output, writing.html)):
            stack.enter_context(staging.locked(name))
        self.source, self.result_type, self.totals = source, type(blank), totals
        self.error_field = source.error_field
        self.file = self._file_writer(writing, blank, stack)
        self.resumed = self.file if writing.resume else None
        self.record = self.resumed.stored_record() if self.resumed else None  # the earlier run's
        self.count: int | None = None  # of all rows, unless a pipe hides it
        self.first: Row | None = None  # of the remaining rows
        self.sample: list[Row] = []  # kept rows that must get the same results again
        if source.skip_errors:
            totals.why = "for errors"

    def remaining(self, call_fields: dict[str, Any]) -> Iterator[Row]:
        """Check the input, and return the rows that have no result yet. No file is changed."""
        self._preview()
        rows = self.source.read()
        if self.resumed:
            error_field = self.source.layout.error_field
            kept = resume.kept(self.resumed, rows, self.result_type, error_field, call_fields)
            self.sample = resume.sample(map(self._counted, kept), self.record)
        self.first = first = next(rows, None)
        if self.resumed:
            self.resumed.check_next(first)
        if first is None:
            return rows
        if self.source.ends_run(first):
            raise first.failure
        if self.totals.rows and not self.record:
            print("warning: the output has no record of its model and options", file=sys.stderr)
        if first.error is None:
            print(announcement(first), file=sys.stderr)
        return self.source.up_to_failure(itertools.chain([first], rows))

    def write(
        self, scored: Iterable[list[Row]], run: Record, client: Client | None, *others: Writer
    ) -> None:
        """Write to the file and to `others`. The record is `run`, with the client's model."""
        calls, done, todo = self.source.until_failure(scored), self.totals.rows, self.first
        bar = tqdm(total=self.count, initial=done, unit=" items", leave=False, disable=not todo)
        with bar:
            first = next(calls, [])
            self._begin(run | {"model": client and client.model}, others)
            try:
                for rows in itertools.chain([first] if first else [], calls):
                    if self.file and client:  # an Engine feeds its GPU only while its loop runs
                        client.backend.run(asyncio.to_thread(self.file.write, rows))
                    for writer in self.totals, *others:
                        writer.write(rows)
                    bar.update(len(rows))
                if self.file and self.file.replaces and not self.totals.items:
                    raise ValueError("no row could be scored, so the earlier output stays")
                for writer in filter(None, (self.totals, self.file, *others)):
                    writer.finish()
            except BaseException:
                if self.file and self.totals.rows:
                    bar.write(f"{self.totals.rows} rows are kept in {self.file.place}", sys.stderr)
                raise

    def _counted(self, row: Row) -> Row:
        self.totals.write([row])
        if row.error and row.error_code != Code.EMPTY:
            self.totals.why = "for errors"
        return row

    def _preview(self) -> None:
        """Read all that can be read twice, so that a bad row shows before a model loads."""
        count = 0

        def checked() -> Iterator[Row]:
            nonlocal count
            for row in self.source.read(preview=True):
                # A resumed run may hold rows that were skipped before.
                if row.ends_run or (self.source.ends_run(row) and not self.resumed):
                    raise row.failure
                count += 1
                yield row

        rows = checked()
        if self.file:
            self.file.preview(_in_calls(rows))
        for _ in rows:
            pass
        self.count = None if any(file.is_pipe for file in self.source.files) else count

    def _begin(self, run: Record, others: Sequence[Writer]) -> None:
        record = self.record or resume.new_record(run) | {
            "columns": list(self.first.columns if self.first else ()),
            "unrecorded_rows": self.totals.rows,
            "earlier": resume.earlier_records(self.source, run) if self.file else [],
        }
        record = record | {"model": record["model"] or run["model"]}
        if self.first or not self.totals.rows:  # any kept rows have been checked
            record["rules"] = resume.RULES
        elif not self.record:
            del record["rules"]
        for writer in others:
            writer.begin(record)
            for rows in _in_calls(self._kept_rows()):
                writer.write(rows)
        if self.file:
            self.file.begin(record)

    def _kept_rows(self) -> Iterator[Row]:
        """Yield an earlier run's rows from its output, since the input may have been a pipe."""
        for stored in map(without_nulls, self.resumed.stored_rows() if self.resumed else ()):
            row = self.source.with_items(Row("", stored))
            resume.restore(row, stored, self.result_type, self.source.layout.error_field)
            yield row

    def _file_writer(self, writing: Writing, blank: Any, stack: ExitStack) -> FileWriter | None:
        if not (name := writing.output):
            return None
        if (suffix := files.suffix(name)) in (
            ".csv",
            ".tsv",
            ".arrow",
            ".feather",
            *files.UNREADABLE,
        ):
            raise ValueError(
                f"--output: results hold arrays, so write .jsonl or .parquet, not {suffix}"
            )
        if files.FORMATS.get(suffix) != "parquet":
            return jsonl.File(name, writing.resume, self.error_field, stack)
        if not name.lower().endswith(suffix):
            raise ValueError("--output: Parquet is compressed already, and takes no further suffix")
        from sglang_ext.data.write import parquet  # pyarrow is slow to load

        return parquet.File(name, writing.resume, self.source, blank)


def _in_calls(rows: Iterable[Row]) -> Iterator[list[Row]]:
    return batching.split(rows, lambda row: size(row.fields))


def announcement(row: Row) -> str:
    *context, scored = *row.columns[: -len(row.items)], row.columns[-len(row.items) :]
    after = f', after "{context[0]}"' if context else ", with no column as its context"
    if not context and any("context" in item for item in row.items.values()):
        after = ", after a context that is made from the row"
    return "Scoring " + " and ".join(f'"{name}"' for name in scored) + after
