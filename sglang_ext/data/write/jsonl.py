"""Results as JSON Lines, format 1."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import orjson
import pybase64

from sglang_ext.data.read import files
from sglang_ext.data.rows import Fields, Row, stored_fields
from sglang_ext.data.write.staging import Staged, set_aside
from sglang_ext.data.write.writer import FileWriter, Record


class File(FileWriter):
    """The record is a small file beside it."""

    def __init__(self, name: str, resume: bool, error_field: str | None, stack: ExitStack) -> None:
        self.staged, self.compression = Staged(name, resume), files.compression(name)
        if resume and self.compression:
            raise ValueError("--resume needs an --output that is not compressed")
        self.resume, self.error_field, self.replaces = resume, error_field, self.staged.replaces
        self.place, self.stack = self.staged.working, stack.enter_context(ExitStack())
        self.name, self.kept_bytes, self.half_line = name, 0, b""

    def stored_record(self) -> Record | None:
        beside = record_path(self.place)
        has_lines = self.place.is_file() and self.place.stat().st_size > 0
        return json.loads(beside.read_bytes()) if has_lines and beside.exists() else None

    def stored_rows(self) -> Iterator[Any]:
        self.kept_bytes = 0
        if not self.place.is_file():
            return
        with open(self.place, "rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    self.half_line = line
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    raise ValueError(f"--resume: line {number} of the output is not JSON") from None
                self.kept_bytes += len(line)

    def as_stored(self, row: Row) -> Fields:
        return json.loads(_own_fields(row))

    def check_next(self, row: Row | None) -> None:
        """With no whole line to go by, the half of one must begin as we would write it."""
        start = b"" if row is None else _opening(row)
        if not self.kept_bytes and start[: len(self.half_line)] != self.half_line[: len(start)]:
            raise ValueError(f"--resume: {self.place} is not an output for this input")

    def begin(self, record: Record) -> None:
        beside = record_path(self.place)
        if self.resume and self.place.is_file():
            os.truncate(self.place, self.kept_bytes)
        elif self.place == self.staged.partial and self.place.exists():
            aside = set_aside(self.place)
            if beside.exists():
                beside.rename(record_path(aside))
        if not self.staged.is_device:
            (fresh := Path(f"{beside}.new")).write_text(json.dumps(record, indent=2))
            fresh.replace(beside)
        file = self.stack.enter_context(self.place.open("wb" if self.compression else "ab"))
        self.file = self.stack.enter_context(files.compressed(file, self.name, "wb"))

    def write(self, rows: Sequence[Row]) -> None:
        self.file.writelines(line(row, self.error_field) for row in rows)
        self.file.flush()

    def finish(self) -> None:
        self.stack.close()
        if self.place != (path := self.staged.path):
            record_path(path).unlink(missing_ok=True)  # it must never describe another run's lines
            self.staged.finish()
            record_path(self.place).replace(record_path(path))


def line(row: Row, error_field: str | None) -> bytes:
    added: Fields = dict.fromkeys(row.items)
    for name, result in row.results.items():
        stored = stored_fields(result.__class__)
        added[name] = {k: v for k, v in vars(result).items() if v is not None and k in stored}
    if row.error and error_field:
        added[error_field] = row.error
    return _opening(row) + orjson.dumps(added, option=orjson.OPT_SERIALIZE_NUMPY)[1:] + b"\n"


def record_path(path: Path) -> Path:
    return Path(f"{path}.run")


def _opening(row: Row) -> bytes:
    """Return a line of output, up to its results."""
    return _own_fields(row)[:-1] + b"," * bool(row.fields)


def _own_fields(row: Row) -> bytes:
    try:
        return orjson.dumps(row.fields, _as_text)
    except orjson.JSONEncodeError:
        try:  # orjson stops at integers of 64 bits
            return msgspec.json.encode(row.fields)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{row.name}: cannot be written as JSON: {error}") from None


def _as_text(value: object) -> str:
    """Return the text for a value of a Parquet input that JSON has no type for."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        return pybase64.b64encode_as_string(value)
    raise TypeError
