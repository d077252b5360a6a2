"""The rows of a file, in each format. All are streamed."""

import io
import itertools
import json
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sglang_ext.data.read import decoding, delimited
from sglang_ext.data.read.files import File
from sglang_ext.data.rows import Row


@dataclass(frozen=True)
class Reading:
    """The command's options for reading, under the names of its flags."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    skip_lines: int | None = None
    quotes: bool | None = None


def rows(file: File, reading: Reading, scored: Sequence[str]) -> Iterator[Row]:
    """`scored` are the columns that may be scored. A line of plain text becomes the first."""
    with file.open() as stream:
        if file.format == "parquet" and file.is_pipe:  # its index lies at its end
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                yield from parquet_rows(copy)
        elif file.format == "arrow":
            yield from _ipc_rows(stream)
        elif file.format == "parquet":
            yield from parquet_rows(stream)
        else:
            with closing(decoding.pieces(stream, reading.encoding)) as pieces:
                yield from _text_rows(pieces, file.format, reading, scored)


def parquet_rows(source: IO[bytes] | Path) -> Generator[Row, None, None]:
    """The file is buffered, so that one huge row group is streamed too."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from arrow_rows(file.schema_arrow, file.iter_batches(64, use_threads=False))


def _ipc_rows(stream: Any) -> Iterator[Row]:
    """Arrow has two forms: a stream, as `datasets` saves it, and a file with an index."""
    from pyarrow import ArrowInvalid, ipc

    stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    try:
        if stream.peek(6).startswith(b"ARROW1"):
            reader = ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(stream)
        parts = (batch.slice(first, 64) for batch in batches for first in range(0, len(batch), 64))
        yield from arrow_rows(reader.schema, parts)
    except (ArrowInvalid, OSError) as error:
        raise ValueError(f"the file is cut off, damaged, or not Arrow ({error})") from None


def arrow_rows(schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    from sglang_ext.data import arrow_json

    types = {column.name: column.type for column in schema}
    rows = itertools.chain.from_iterable(map(arrow_json.decoded, batches))
    for number, fields in enumerate(rows, 1):
        yield Row(f"row {number}", fields, types=types)


def _text_rows(
    pieces: Iterator[str], format: str | None, reading: Reading, scored: Sequence[str]
) -> Iterator[Row]:
    start = []
    for piece in pieces:
        start.append(piece)
        if piece.strip():
            break
    first, pieces = "".join(start).lstrip()[:1], itertools.chain(start, pieces)
    if format in ("csv", "tsv"):
        lines = itertools.islice(decoding.lines(pieces), reading.skip_lines, None)
        delimiter = reading.delimiter or ("\t" if format == "tsv" else None)
        yield from delimited.rows(lines, scored, delimiter, reading.quotes)
    elif first == "[" and format in ("json", "jsonl"):
        for number, member in enumerate(_json_array(pieces), 1):
            yield _json_row(f"row {number}", member)
    else:
        is_json = first == "{" if format is None else format != "text"
        for number, line in enumerate(decoding.lines(pieces), 1):
            if line.strip():
                name, line = f"line {number}", line.rstrip("\r\n")
                yield _json_row(name, line) if is_json else Row(name, {scored[0]: line})


def _json_row(name: str, text: str) -> Row:
    try:
        return Row(name, fields if isinstance(fields := json.loads(text), dict) else {})
    except json.JSONDecodeError as error:
        return Row(name, {}, f"not JSON, at column {error.colno}: {error.msg}")
    except (RecursionError, ValueError) as error:
        return Row(name, {}, f"not JSON that can be read: {error}")


def _json_array(pieces: Iterable[str]) -> Iterator[str]:
    """Yield the text of each member. DuckDB streams them from a copy in UTF-8."""
    import duckdb

    query = "FROM read_json_objects(?, format = 'array', maximum_object_size = ?)"
    with (
        tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy,
        duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database,
    ):
        copy.writelines(pieces)
        copy.flush()
        database.execute("SET enable_progress_bar = false; SET enable_external_file_cache = false")
        try:
            result = database.execute(query, [copy.name, delimited.LONGEST_ROW])
            while members := result.fetchmany(256):
                yield from (member for (member,) in members)
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(copy.name, "the input")
            raise ValueError(f"not a JSON array: {cause}") from None
