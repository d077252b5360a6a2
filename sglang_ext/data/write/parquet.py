"""Results as Parquet, format 1."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sglang_ext.data.read import Input, files
from sglang_ext.data.read.formats import parquet_rows
from sglang_ext.data.rows import Row, stored_fields
from sglang_ext.data.write.columns import Columns, widened
from sglang_ext.data.write.staging import remove_set_aside, set_aside
from sglang_ext.data.write.writer import FileWriter, Record

_FORMAT, _RECORD = b"sglang_ext.format", b"sglang_ext.run"
_WHOLE = "_whole"  # readers of a folder skip such a name
_SCALAR_TYPES = {float: pa.float64(), int: pa.int32(), bool: pa.bool_(), str | None: pa.string()}


class ResultColumns:
    """`blank` is a result of the kind that the rows get."""

    def __init__(self, source: Input, blank: Any) -> None:
        self.source, self.type = source, _structs([blank]).type

    def of(self, rows: Sequence[Row], schema: pa.Schema | None = None) -> dict[str, pa.Array]:
        """With no rows, return the columns that rows of `schema` would get."""
        example = Row("", dict.fromkeys(schema.names if schema else (), "a"))
        added, named = {}, rows or [self.source.with_items(example)]
        for name in dict.fromkeys(name for row in named for name in row.items):
            results = [row.results.get(name) for row in rows]
            added[name] = _structs(results) if any(results) else pa.nulls(len(rows), self.type)
        if self.source.error_field:
            added[self.source.error_field] = pa.array([row.error for row in rows], pa.string())
        return added


class File(FileWriter):
    """Writes each call twice in `PATH.parts`: as a part of its own, and into the whole file.

    A Parquet file is unreadable until it is closed, and needs its columns before its first row. So
    after a kill, or if a later row has a new field, the whole file is made again from the parts.
    """

    whole: pq.ParquetWriter | None = None  # while it holds all the parts

    def __init__(self, name: str, resume: bool, source: Input, blank: Any) -> None:
        self.source, self.results = source, ResultColumns(source, blank)
        self.path = Path(os.path.realpath(name))
        self.place = Path(f"{self.path}.parts")
        self.unfinished = self.place / "unfinished"
        self.parts = sorted(self.place.glob("*.part")) if resume else []
        if resume and not self.parts and self.path.exists():
            self.parts = [self.path]
        self.replaces = not resume and self.path.exists() and _has_rows(self.path)
        self.columns, self.result_columns = Columns(), set[str]()

    def preview(self, calls: Iterator[list[Row]]) -> None:
        for rows in calls:
            self.columns.table(rows)
        self.columns.check()

    def stored_record(self) -> Record | None:
        return record_in(pq.read_schema(self.parts[-1])) if self.parts else None

    def stored_rows(self) -> Iterator[Any]:
        return (row.fields for part in list(self.parts) for row in parquet_rows(part))

    def begin(self, record: Record) -> None:
        self.record = record
        if not self.parts and any(self.place.glob("*.part")):
            set_aside(self.place)
        self.place.mkdir(exist_ok=True)
        if self.parts == [self.path]:
            shutil.copyfile(self.path, self.unfinished)
            self.parts.clear()
            self._keep()

    def write(self, rows: Sequence[Row]) -> None:
        table, added = self.columns.table(rows), self.results.of(rows)
        self.result_columns.update(added)
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)
        try:
            with self._open(self.unfinished, table.schema) as part:
                part.write_table(table := table.select(part.schema.names))
        except pa.ArrowException:
            self.columns.check()
            raise
        if not self.parts:
            self.whole = self._open(self.place / _WHOLE, table.schema)
        self._keep()
        if self.whole and self.whole.schema == table.schema:
            self.whole.write_table(table)
        elif self.whole:
            self.whole.close()
            self.whole = None

    def finish(self, footer: dict[bytes, bytes] | None = None) -> None:
        with self.whole or self._joined() as whole:
            whole.add_key_value_metadata(footer or {})
        (self.place / _WHOLE).replace(self.path)
        self.unfinished.unlink(missing_ok=True)
        for part in reversed(self.parts):  # so that what a kill leaves is still the start of a run
            part.unlink()
        self.place.rmdir()
        remove_set_aside(self.place)

    def _joined(self) -> pq.ParquetWriter:
        schema = pa.schema([]) if self.parts else self._schema_without_rows()
        for part in self.parts:
            schema = pa.unify_schemas([schema, pq.read_schema(part)], promote_options="permissive")
        whole = self._open(self.place / _WHOLE, schema)
        for part in self.parts:
            with pq.ParquetFile(part) as file:
                for group in map(file.read_row_group, range(file.num_row_groups)):
                    whole.write_table(widened(whole.schema, group))
        return whole

    def _schema_without_rows(self) -> pa.Schema:
        """Return the columns that rows would have had, so that shards can be read together."""
        own = schema_of(self.source.files[0]) or pa.schema([])
        added = {name: column.type for name, column in self.results.of([], own).items()}
        return pa.schema([*(column for column in own if column.name not in added), *added.items()])

    def _open(self, path: Path, schema: pa.Schema) -> pq.ParquetWriter:
        """Logprobs seldom repeat, so a dictionary only costs time.

        Half the bytes of a widened bfloat16 are 0, and compress once they lie together.
        """
        states = [f"{name}.hidden_states.list.element.list.element" for name in self.result_columns]
        columns = sorted(schema, key=lambda column: column.name in self.result_columns)
        schema = pa.schema(columns, {_FORMAT: b"1", _RECORD: json.dumps(self.record)})
        path.unlink(missing_ok=True)  # a failed run in this process may still have it open
        return pq.ParquetWriter(path, schema, use_dictionary=False, use_byte_stream_split=states)

    def _keep(self) -> None:
        self.parts.append(self.unfinished.replace(self.place / f"{len(self.parts):09}.part"))


def schema_of(file: files.File) -> pa.Schema | None:
    if file.format != "parquet" or file.is_pipe:
        return None
    with file.open() as stream:
        return pq.read_schema(stream)


def record_in(schema: pa.Schema | None) -> Record | None:
    return json.loads(((schema is not None and schema.metadata) or {}).get(_RECORD, "null"))


def _has_rows(path: Path) -> bool:
    with suppress(pa.ArrowException):
        return pq.read_metadata(path).num_rows > 0
    return True  # of some other kind


def _structs(results: Sequence[Any]) -> pa.Array:
    """Return a column of results, with null for None."""
    some, fields = next(filter(None, results)), {}
    for name, kind in stored_fields(some.__class__).items():
        values = [getattr(result, name, None) for result in results]
        if kind in _SCALAR_TYPES:
            fields[name] = pa.array(values, _SCALAR_TYPES[kind])
        elif any(value is not None for value in values):
            fields[name] = _lists(values)
    missing = pa.array([result is None for result in results])
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=missing)


def _lists(arrays: list[np.ndarray | None]) -> pa.ListArray:
    """Return arrays [n] or [n, k] as nested lists, with no Python object for a value."""
    present = [array for array in arrays if array is not None]
    values = pa.array(np.concatenate(present, axis=None))
    if present[0].ndim == 2:
        lengths, widths = np.array([array.shape for array in present]).T
        values = pa.ListArray.from_arrays(np.r_[0, widths.repeat(lengths).cumsum()], values)
    ends = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    return pa.ListArray.from_arrays(ends, values, mask=pa.array([a is None for a in arrays]))
