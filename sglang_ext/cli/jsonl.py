"""Results as JSON Lines, format 1."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import fsspec
import msgspec
import orjson
import pybase64
from tqdm import tqdm

from sglang_ext.cli.lines import Line
from sglang_ext.cli.record import Record
from sglang_ext.cli.staging import Staged, set_aside


def open_stdout() -> IO[bytes]:
    """A copy, since an Engine's own printing is turned away from descriptor 1."""
    return open(os.dup(1), "wb")


class Stream:
    """Writes to standard output."""

    replaces = False

    def __init__(self, error_field: str, stack: ExitStack) -> None:
        self.error_field, self.file = error_field, stack.enter_context(open_stdout())

    def begin(self, record: Record) -> None:
        """A stream has no place for the record."""

    def write(self, lines: Sequence[Line]) -> None:
        for line in lines:
            row: dict[str, Any] = dict.fromkeys(line.items)
            for name, result in line.results.items():
                row[name] = {key: value for key, value in vars(result).items() if value is not None}
            if line.error:
                row[self.error_field] = line.error
            results = orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)
            self.file.write(_opening(line) + results[1:] + b"\n")
        with tqdm.external_write_mode():
            self.file.flush()

    def finish(self) -> None:
        """Every line is in its place already."""


class Writer(Stream):
    """Writes to a file, and the record to a small one beside it."""

    def __init__(self, name: str, resume: bool, error_field: str, stack: ExitStack) -> None:
        self.staged, self.compression = Staged(name, resume), fsspec.utils.infer_compression(name)
        if resume and self.compression:
            raise ValueError("--resume needs an --output that is not compressed")
        self.resume, self.error_field, self.replaces = resume, error_field, self.staged.replaces
        self.place, self.stack = self.staged.working, stack.enter_context(ExitStack())
        self.kept, self.rest = 0, b""

    def record(self) -> Record | None:
        beside = _beside(self.place)
        has_lines = self.place.is_file() and self.place.stat().st_size > 0
        return json.loads(beside.read_bytes()) if has_lines and beside.exists() else None

    def earlier(self) -> Iterator[Any]:
        """An earlier run's rows, which `begin` then keeps. A line without its end is dropped."""
        self.kept = 0
        if not self.place.is_file():
            return
        with open(self.place, "rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    self.rest = line
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    raise ValueError(f"--resume: line {number} of the output is not JSON") from None
                self.kept += len(line)

    def check_rest(self, first: Line | None) -> None:
        """With no whole line to go by, the half of one must begin as we would write it."""
        start = b"" if first is None else _opening(first)
        if not self.kept and start[: len(self.rest)] != self.rest[: len(start)]:
            raise ValueError(f"--resume: {self.place} is not an output for this input")

    def as_stored(self, line: Line) -> Any:
        return json.loads(_own(line))

    def begin(self, record: Record) -> None:
        if self.resume and self.place.is_file():
            os.truncate(self.place, self.kept)
        elif self.place == self.staged.partial and self.place.exists():
            aside = set_aside(self.place)
            if _beside(self.place).exists():
                _beside(self.place).rename(_beside(aside))
        if not self.staged.is_device:
            (fresh := Path(f"{_beside(self.place)}.new")).write_text(json.dumps(record, indent=2))
            fresh.replace(_beside(self.place))
        if self.compression:
            opened = fsspec.open(str(self.place), "wb", compression=self.compression)
        else:
            opened = open(self.place, "ab")  # noqa: SIM115
        self.file = self.stack.enter_context(opened)

    def finish(self) -> None:
        self.stack.close()
        if self.place != (path := self.staged.path):
            _beside(path).unlink(missing_ok=True)  # it must never describe another run's lines
            self.staged.finish()
            _beside(self.place).replace(_beside(path))


def _beside(path: Path) -> Path:
    return Path(f"{path}.run")


def _opening(line: Line) -> bytes:
    """A line of output, up to its results."""
    return _own(line)[:-1] + b"," * bool(line.fields)


def _own(line: Line) -> bytes:
    try:
        return orjson.dumps(line.fields, _as_text)
    except orjson.JSONEncodeError:
        try:  # orjson stops at integers of 64 bits
            return msgspec.json.encode(line.fields)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{line.name}: cannot be written as JSON: {error}") from None


def _as_text(value: object) -> str:
    """For the values of a Parquet input that JSON has no type for."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, bytes):
        return pybase64.b64encode_as_string(value)
    raise TypeError
