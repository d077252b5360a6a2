"""The input of `sglang-ext score`: JSON Lines, plain text or Parquet, as a stream of items."""

import codecs
import io
import itertools
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import fsspec
import orjson
import webencodings
from pydantic import ValidationError

from sglang_ext.params import describe
from sglang_ext.protocol import Item

_IS_JSON = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}
_DAMAGED = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
# No valid text decodes to a lone surrogate, so one can mark bad bytes until their line is known.
_BAD_BYTES = "\udc00"
codecs.register_error("sglang_ext.mark", lambda error: (_BAD_BYTES, error.end))


class Line(NamedTuple):
    name: str  # "line 3", or "row 3"
    fields: dict[str, Any]  # the user's own, which the output repeats
    item: dict[str, Any]


def suffix(name: str) -> str:
    """The suffix that tells a file's format: `.jsonl`, for `a.jsonl.gz`."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if fsspec.utils.infer_compression(name) else path.suffix


def is_parquet(name: str) -> bool:
    return suffix(name) in (".parquet", ".pq")


def open_source(name: str) -> AbstractContextManager[IO[bytes]]:
    if name == "-":
        return open(0, "rb", closefd=False)
    if os.path.exists(name) and not os.path.isfile(name):  # fsspec seeks, which a pipe cannot
        return open(name, "rb")
    return fsspec.open(name, "rb", compression="infer")


def read(
    source: IO[bytes], name: str, field: str | None = None, encoding: str = "utf-8"
) -> Iterator[Line]:
    """Blank lines are skipped. The name's suffix decides the format, else the first line."""
    if is_parquet(name):
        from sglang_ext.cli import parquet

        for number, row in enumerate(parquet.rows(source), 1):
            yield to_line(f"row {number}", row, field)
        return
    is_json = _IS_JSON.get(suffix(name))
    for place, text in _texts(source, encoding):
        if is_json is None:
            is_json = text.lstrip().startswith("{")
        try:
            fields = orjson.loads(text) if is_json else {field or "text": text}
        except orjson.JSONDecodeError as error:
            raise ValueError(f"{place}: not JSON, at column {error.colno}: {error.msg}") from None
        yield to_line(place, fields, field)


def to_line(name: str, fields: Any, field: str | None) -> Line:
    wanted = [field] if field else ["continuation", "text"]
    if not isinstance(fields, dict) or not fields.keys() & wanted:
        expected = " or ".join(f'"{key}"' for key in wanted)
        found = f"; --field can name one of: {', '.join(fields)}" if type(fields) is dict else ""
        raise ValueError(f"{name}: expected an object with {expected}{found}")
    earlier = fields.get("score")
    if earlier is not None and not (isinstance(earlier, dict) and "sum_logprob" in earlier):
        raise ValueError(f'{name}: the result would replace its own "score": rename that field')
    # Parquet has null where a row lacks a field.
    given = {key: value for key, value in fields.items() if value is not None}
    item = {key: given[key] for key in Item.model_fields if key in given and key != field}
    item["continuation"] = next((given[key] for key in wanted if key in given), None)
    try:
        Item.model_validate(item)
    except ValidationError as error:
        raise ValueError(f"{name}: {describe(error)}") from None
    return Line(name, fields, item)


def _texts(source: IO[bytes], encoding: str) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each with its name."""
    if webencodings.lookup(encoding) is None:
        raise ValueError(f"--encoding: {encoding} is not a known encoding")
    number = 0
    try:
        chunks, used = webencodings.iter_decode(source, encoding, errors="sglang_ext.mark")
        for number, text in enumerate(_split(chunks), 1):
            if _BAD_BYTES in text or "\0" in text:
                raise ValueError(f"line {number}: not {used.name} text; see --encoding")
            if text.strip():
                yield f"line {number}", text
    except _DAMAGED as error:
        raise ValueError(f"line {number + 1}: cannot be read: {error}") from None


def _split(chunks: Iterable[str]) -> Iterator[str]:
    """Lines end at LF, CRLF or CR, and not at the other breaks that `str.splitlines` knows."""
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    for chunk in itertools.chain(chunks, ["\n"]):
        *whole, rest = (rest + newlines.decode(chunk)).split("\n")
        yield from whole
