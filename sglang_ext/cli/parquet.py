"""Results as Parquet, format 1."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sglang_ext.cli.columns import Columns, widened
from sglang_ext.cli.lines import Line
from sglang_ext.cli.readers import parquet_rows
from sglang_ext.cli.record import Record
from sglang_ext.cli.staging import remove_set_aside, set_aside
from sglang_ext.client import Score

_FORMAT, _RECORD = b"sglang_ext.format", b"sglang_ext.run"
_SCALARS = {"sum_logprob": pa.float64(), "is_greedy": pa.bool_(), "weight_version": pa.string()}


class Writer:
    """Keeps each call as a file in `PATH.parts`, and joins them at the end.

    A Parquet file is unreadable until it is closed, and needs its columns before its first row.
    Parts survive a kill, and let a field of a pipe's JSON Lines first appear on any line.
    """

    def __init__(self, name: str, resume: bool, error_field: str | None) -> None:
        self.path, self.error_field = Path(os.path.realpath(name)), error_field
        self.place = Path(f"{self.path}.parts")
        self.unfinished = self.place / "unfinished"
        self.parts = sorted(self.place.glob("*.part")) if resume else []
        if resume and not self.parts and self.path.exists():
            self.parts = [self.path]
        self.replaces = not resume and self.path.exists()
        self.columns, self.last_columns = Columns(), set[str]()

    def record(self) -> Record | None:
        metadata = self.parts and pq.read_schema(self.parts[-1]).metadata
        return json.loads(metadata[_RECORD]) if metadata and _RECORD in metadata else None

    def earlier(self) -> Iterator[Any]:
        return (row.fields for part in list(self.parts) for row in parquet_rows(part))

    def check_rest(self, first: Line | None) -> None:
        """A part is whole or absent."""

    def as_stored(self, line: Line) -> Any:
        return line.fields

    def begin(self, record: Record) -> None:
        self.metadata = {_FORMAT: b"1", _RECORD: json.dumps(record).encode()}
        if not self.parts and any(self.place.glob("*.part")):
            set_aside(self.place)
        self.place.mkdir(exist_ok=True)
        if self.parts == [self.path]:
            shutil.copyfile(self.path, self.unfinished)
            self.parts.clear()
            self._keep()

    def write(self, lines: Sequence[Line]) -> None:
        table = self.columns.table(lines)
        added = {
            name: _scores([line.results.get(name) for line in lines])
            for name in dict.fromkeys(name for line in lines for name in line.items)
        }
        if self.error_field:
            added[self.error_field] = pa.array([line.error for line in lines], pa.string())
        self.last_columns.update(added)
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)
        try:
            pq.write_table(
                table.replace_schema_metadata(self.metadata), self.unfinished, **self._form()
            )
        except pa.ArrowException:
            self.columns.check()
            raise
        self._keep()

    def finish(self) -> None:
        schema = pa.schema([])
        for part in self.parts:
            schema = pa.unify_schemas([schema, pq.read_schema(part)], promote_options="permissive")
        columns = sorted(schema, key=lambda column: column.name in self.last_columns)
        schema = pa.schema(columns, self.metadata)
        with pq.ParquetWriter(self.unfinished, schema, **self._form()) as writer:
            for part in self.parts:
                with pq.ParquetFile(part) as file:
                    for group in map(file.read_row_group, range(file.num_row_groups)):
                        writer.write_table(widened(schema, group))
        self.unfinished.replace(self.path)
        for part in reversed(self.parts):  # so that what a kill leaves is still the start of a run
            part.unlink()
        self.place.rmdir()
        remove_set_aside(self.place)

    def _form(self) -> dict[str, Any]:
        """Logprobs seldom repeat, so a dictionary only costs time.

        Half the bytes of a widened bfloat16 are 0, and compress once they lie together.
        """
        states = [f"{name}.hidden_states.list.element.list.element" for name in self.last_columns]
        return {"use_dictionary": False, "use_byte_stream_split": states}

    def _keep(self) -> None:
        self.parts.append(self.unfinished.replace(self.place / f"{len(self.parts):09}.part"))


def _scores(results: Sequence[Score | None]) -> pa.Array:
    if (some := next(filter(None, results), None)) is None:
        return pa.nulls(len(results))
    fields = {}
    for name in some.__dataclass_fields__:
        values = [getattr(result, name, None) for result in results]
        if name in _SCALARS:
            fields[name] = pa.array(values, _SCALARS[name])
        elif any(value is not None for value in values):
            fields[name] = _lists(values)
    missing = pa.array([result is None for result in results])
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=missing)


def _lists(arrays: list[np.ndarray | None]) -> pa.ListArray:
    """Arrays [n] or [n, k] as nested lists, with no Python object for a value."""
    present = [array for array in arrays if array is not None]
    values = pa.array(np.concatenate([array.ravel() for array in present]))
    if present[0].ndim == 2:
        widths = np.repeat([array.shape[1] for array in present], [len(array) for array in present])
        values = pa.ListArray.from_arrays(np.r_[0, widths.cumsum()], values)
    ends = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    return pa.ListArray.from_arrays(ends, values, mask=pa.array([a is None for a in arrays]))
