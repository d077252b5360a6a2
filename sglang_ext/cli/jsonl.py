"""Results as JSON Lines, format 1."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal
from typing import IO, Any

import fsspec
import orjson
from tqdm import tqdm

from sglang_ext.cli.lines import Line
from sglang_ext.client import Score


def open_stdout() -> IO[bytes]:
    """A copy, since an Engine's own printing is turned away from descriptor 1."""
    return open(os.dup(1), "wb")


class Writer:
    """Writes to `path`, or to standard output."""

    file: IO[bytes]

    def __init__(self, path: str | None) -> None:
        self.path, self.kept = path, 0

    def earlier(self) -> Iterator[Any]:
        """An earlier run's rows, which `open` then keeps. A line without its end is dropped."""
        if not self.path or fsspec.utils.infer_compression(self.path):
            raise ValueError("--resume needs an --output that is not compressed")
        self.kept = 0
        if not os.path.isfile(self.path):
            return
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    yield orjson.loads(line)
                except orjson.JSONDecodeError:
                    raise ValueError(f"--resume: line {number} of the output is not JSON") from None
                self.kept += len(line)

    def open(self, stack: ExitStack) -> None:
        if self.path and fsspec.utils.infer_compression(self.path):
            self.file = stack.enter_context(fsspec.open(self.path, "wb", compression="infer"))
            return
        if self.path and self.kept:
            os.truncate(self.path, self.kept)
        mode = "ab" if self.kept else "wb"
        self.file = stack.enter_context(open(self.path, mode) if self.path else open_stdout())  # noqa: SIM115

    def write(self, lines: Sequence[Line], results: Sequence[Score]) -> None:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        for line, result in zip(lines, results, strict=True):
            fields = {name: value for name, value in vars(result).items() if value is not None}
            try:
                self.file.write(orjson.dumps(line.fields | {"score": fields}, _as_text, options))
            except orjson.JSONEncodeError as error:
                raise ValueError(f"{line.name}: {error}; write Parquet instead") from None
        with tqdm.external_write_mode():
            self.file.flush()

    def finish(self) -> None:
        """Every line is in its place already."""


def _as_text(value: object) -> str:
    """For the values of a Parquet input that JSON has no type for."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    raise TypeError
