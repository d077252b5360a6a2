"""The rows of a file, in each format. All are streamed."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from sglang_ext.cli import tables, text
from sglang_ext.cli.sources import Source


class Row(NamedTuple):
    name: str  # "line 3", or "row 3"
    fields: Any
    error: str | None = None
    types: dict[str, Any] | None = None  # of Parquet's columns


class Reading(NamedTuple):
    encoding: str = "utf-8"
    text_field: str = "text"  # what a plain line is called
    table: tables.Options = tables.Options()


def rows(source: Source, reading: Reading) -> Iterator[Row]:
    with source.open() as file:
        if source.format == "parquet":
            yield from _parquet(file, source.is_pipe)
            return
        chunks = text.chunks(file, reading.encoding)
        if source.format in ("csv", "tsv"):
            found = tables.delimited(chunks, reading.table, tabs=source.format == "tsv")
            yield from (Row(f"row {number}", fields) for number, fields in found)
            return
        first, chunks = _first_character(chunks)
        if first == "[" and source.format in ("json", "jsonl"):
            members = enumerate(tables.json_array(chunks), 1)
            yield from (_decoded(f"row {number}", member) for number, member in members)
            return
        is_json = first == "{" if source.format is None else source.format != "text"
        for number, line in text.lines(chunks):
            name = f"line {number}"
            yield _decoded(name, line) if is_json else Row(name, {reading.text_field: line})


def _first_character(chunks: Iterator[str]) -> tuple[str, Iterator[str]]:
    seen = []
    for chunk in chunks:
        seen.append(chunk)
        if chunk.strip():
            break
    return "".join(seen).lstrip()[:1], itertools.chain(seen, chunks)


def _decoded(name: str, line: str) -> Row:
    try:
        return Row(name, json.loads(line))
    except json.JSONDecodeError as error:
        return Row(name, {}, f"not JSON, at column {error.colno}: {error.msg}")
    except (RecursionError, ValueError) as error:
        return Row(name, {}, f"not JSON that can be read: {error}")


def _parquet(file: IO[bytes], is_pipe: bool) -> Iterator[Row]:
    with ExitStack() as stack:
        if is_pipe:  # its index lies at its end
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
        yield from parquet_rows(file)


def parquet_rows(source: IO[bytes] | Path) -> Iterator[Row]:
    """Buffered, so that a file of one huge row group is streamed too."""
    import pyarrow.parquet as pq

    numbers = itertools.count(1)
    with pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        types = {column.name: column.type for column in file.schema_arrow}
        for batch in file.iter_batches(64, use_threads=False):
            for fields in batch.to_pylist():
                yield Row(f"row {next(numbers)}", fields, types=types)
