"""Parquet, as input and as results of format 1."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sglang_ext.cli.lines import Line
from sglang_ext.client import Score

_METADATA = {"sglang_ext.format": "1"}
_SCALARS = {"sum_logprob": pa.float64(), "is_greedy": pa.bool_(), "weight_version": pa.string()}


def rows(source: IO[bytes] | Path) -> Iterator[dict[str, Any]]:
    """Buffered, so that a file of one huge row group is streamed too."""
    with pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(64, use_threads=False):
            yield from batch.to_pylist()


def column_types(source: IO[bytes]) -> dict[str, pa.DataType]:
    return {column.name: column.type for column in pq.read_schema(source)}


class Writer:
    """Keeps each call as a file in `PATH.parts`, and joins them at the end.

    A Parquet file is unreadable until it is closed, and needs its columns before its first row.
    Parts survive a kill, and let a field of JSON Lines first appear on any line.
    """

    def __init__(self, path: str, types: dict[str, pa.DataType]) -> None:
        self.path, self.folder, self.types = Path(path), Path(f"{path}.parts"), types
        self.unfinished = self.folder / "unfinished"
        self.parts: list[Path] = []
        self.schema = pa.schema([])

    def earlier(self) -> Iterator[Any]:
        """An earlier run's rows, which `open` then keeps."""
        self.parts = sorted(self.folder.glob("*.part"))
        if not self.folder.exists() and self.path.exists():
            self.parts = [self.path]
        for part in self.parts:
            self._widen(pq.read_schema(part))
            yield from rows(part)

    def open(self, stack: ExitStack) -> None:
        if self.path.is_dir():
            raise ValueError(f"--output: {self.path} is a folder")
        self.folder.mkdir(exist_ok=True)
        stack.callback(self._tidy)
        if self.parts == [self.path]:
            shutil.copyfile(self.path, self.unfinished)
            self.parts.clear()
            self._keep()
        elif not self.parts:
            self._clear()

    def write(self, lines: Sequence[Line], results: Sequence[Score]) -> None:
        names = dict.fromkeys(name for line in lines for name in line.fields if name != "score")
        span, columns = f"{lines[0].name} to {lines[-1].name}", {}
        for name in names:
            try:
                columns[name] = pa.array([x.fields.get(name) for x in lines], self.types.get(name))
            except (pa.ArrowException, OverflowError) as error:
                raise ValueError(f'{span}: "{name}" does not fit one column: {error}') from None
        table = pa.table(columns | {"score": _scores(results)})
        try:
            self._widen(table.schema)
            pq.write_table(table, self.unfinished)
        except pa.ArrowException as error:
            raise ValueError(f"{span}: the fields do not fit Parquet's columns: {error}") from None
        self._keep()

    def finish(self) -> None:
        columns = sorted(self.schema, key=lambda column: column.name == "score")
        empty = pa.schema(columns, _METADATA).empty_table()
        with pq.ParquetWriter(self.unfinished, empty.schema) as writer:
            for part in self.parts:
                with pq.ParquetFile(part) as file:
                    for group in map(file.read_row_group, range(file.num_row_groups)):
                        table = pa.concat_tables([empty, group], promote_options="permissive")
                        writer.write_table(table)
        self.unfinished.replace(self.path)
        self._clear()

    def _keep(self) -> None:
        self.parts.append(self.unfinished.replace(self.folder / f"{len(self.parts):09}.part"))

    def _clear(self) -> None:
        """From the end, so that what a kill leaves is still the start of a run."""
        for part in sorted(self.folder.glob("*.part"), reverse=True):
            part.unlink()
        self.parts.clear()

    def _widen(self, schema: pa.Schema) -> None:
        self.schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")

    def _tidy(self) -> None:
        if not self.parts:
            self.unfinished.unlink(missing_ok=True)
            self.folder.rmdir()


def _scores(results: Sequence[Score]) -> pa.StructArray:
    fields = {}
    for name in vars(results[0]):
        values = [getattr(result, name) for result in results]
        if name in _SCALARS:
            fields[name] = pa.array(values, _SCALARS[name])
        elif any(value is not None for value in values):
            fields[name] = _lists(values)
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _lists(arrays: list[np.ndarray | None]) -> pa.ListArray:
    """Arrays [n] or [n, k] as nested lists, with no Python object for a value."""
    present = [array for array in arrays if array is not None]
    values = pa.array(np.concatenate([array.ravel() for array in present]))
    if present[0].ndim == 2:
        widths = np.repeat([array.shape[1] for array in present], [len(array) for array in present])
        values = pa.ListArray.from_arrays(np.r_[0, widths.cumsum()], values)
    ends = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    return pa.ListArray.from_arrays(ends, values, mask=pa.array([a is None for a in arrays]))
