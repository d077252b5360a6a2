"""A folder with one Parquet file for each input file. A file that has its final name is whole.

Workers share nothing but the folder. Each holds its own run against what others have finished.
"""

import itertools
import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from sglang_ext.data.read import Input, files, formats
from sglang_ext.data.read.files import File
from sglang_ext.data.rows import Row, without_nulls
from sglang_ext.data.write import parquet, resume
from sglang_ext.data.write.writer import Record

_SAMPLED_ROWS = 64
_TOTALS = b"sglang_ext.totals"  # not in the record, which is written before the first row
_SUFFIXES = re.compile(rf"({'|'.join(map(re.escape, files.FORMATS))})(\.\w+)?$", re.I)


class Folder:
    def __init__(self, name: str, inputs: Sequence[File]) -> None:
        self.name = name.rstrip("/") + "/"
        with files.reaching(name):
            self.system, root = fsspec.core.url_to_fs(name, use_listings_cache=False)
        self.root = root.rstrip("/") + "/"
        self.targets = _targets(inputs)  # each input's name in the folder

    def finished(self) -> list[str]:
        """Return the names of all Parquet files in the folder."""
        with files.reaching(self.name):
            paths = self.system.find(self.root)
        return [path.removeprefix(self.root) for path in paths if path.endswith(".parquet")]

    def record(self, target: str) -> Record | None:
        """Return the record of a file that a run has finished here, and None for any other."""
        with self.system.open(self.root + target, "rb") as file:
            try:
                stored = pq.ParquetFile(file)
            except pa.ArrowException:
                return None
        record, footer = parquet.record_in(stored.schema_arrow), stored.metadata.metadata or {}
        if record is None or _TOTALS not in footer:
            return None
        return record | {"totals": json.loads(footer[_TOTALS])}

    def own_record(self, file: File, is_kept: bool) -> Record:
        """Return the record of an input's finished output, which a run keeps or replaces."""
        place = self.name + self.targets[file]
        if (record := self.record(self.targets[file])) is None:
            raise ValueError(f"{place} is in the way: it is not an output for a folder")
        earlier, now = record["input"], describe(file)
        places = {files.absolute(each["path"], os.path.realpath) for each in (earlier, now)}
        has_twin = len(places) > 1 and files.size(earlier["path"]) is not None  # else it has moved
        if has_twin or (is_kept and earlier["bytes"] != now["bytes"]):
            raise ValueError(
                f"{place} was scored from {earlier['path']} of {earlier['bytes']} bytes, and "
                f"{file.name} is not that file: delete the output, or choose another folder"
            )
        return record

    def sample(self, target: str, record: Record, source: Input, result_type: type) -> list[Row]:
        """Return some rows of a finished file, which must get the same results again."""
        found, images = [], posixpath.dirname(record["input"]["path"])
        with (
            self.system.open(self.root + target, "rb") as file,
            closing(formats.parquet_rows(file)) as stored_rows,
        ):
            for stored in itertools.islice(stored_rows, _SAMPLED_ROWS):
                row = Row(f"{self.name}{target}, {stored.name}", without_nulls(stored.fields))
                fields, row.types = dict(row.fields), stored.types
                row.fields = fields | record["partitions"]
                if source.prepared(row, images).error is None:
                    resume.restore(row, fields, result_type, source.layout.error_field)
                    found.append(row)
        return resume.sample(found, record)

    def publish(self, local: Path, file: File) -> None:
        """Move a whole file in. Not every file system makes an upload appear at once."""
        folder = posixpath.dirname(path := self.root + self.targets[file])
        with files.reaching(self.name):
            if not self.system.isdir(folder):
                self.system.makedirs(folder, exist_ok=True)
            self.system.put_file(str(local), hidden := f"{folder}/.{uuid.uuid4().hex}.upload")
            self.system.mv(hidden, path)
        local.unlink()


class Shard(parquet.File):
    """One input's output, in a local folder until it is whole."""

    def __init__(self, scratch: str, source: Input, blank: Any, record: Record) -> None:
        super().__init__(f"{scratch}/shard.parquet", False, source, blank)
        [file] = source.files
        self.partitions = dict(file.partitions)
        facts = {"input": describe(file), "partitions": self.partitions}
        self.begin(record | facts | {"earlier": resume.earlier_records(source, record)})

    def write(self, rows: Sequence[Row]) -> None:
        """A reader takes a column such as `lang` from a folder `lang=en`, and fails on a second."""
        for row, (key, value) in itertools.product(rows, self.partitions.items()):
            if row.fields.get(key) == value and key not in (row.types or ()):
                row.fields.pop(key, None)
        self.record["columns"] = self.record.get("columns") or list(rows[0].columns)
        super().write(rows)

    def close(self, totals: dict[str, Any]) -> Path:
        self.finish({_TOTALS: json.dumps(totals).encode()})
        return self.path


def by_file(calls: Iterable[list[Row]], count: int) -> Iterator[Iterator[list[Row]]]:
    """Yield the rows of each of `count` files in turn, in parts. A file may have none."""
    parts = (list(own) for call in calls for _, own in itertools.groupby(call, lambda x: x.file))
    done = 0
    for index, own in itertools.groupby(parts, lambda part: part[0].file):
        yield from (iter(()) for _ in range(done, index))
        yield own
        done = index + 1
    yield from (iter(()) for _ in range(done, count))


def describe(file: File) -> dict[str, Any]:
    return {"path": files.absolute(file.path), "bytes": files.size(file.path)}


def _targets(inputs: Sequence[File]) -> dict[File, str]:
    targets, owners = {}, dict[str, File]()
    for file in inputs:
        if file.is_pipe:
            raise ValueError(f"a folder as --output needs files, and not {file.name}")
        name = file.relative if file.member is None else f"{file.relative}/{file.member}"
        targets[file] = target = _SUFFIXES.sub("", name) + ".parquet"
        if {"", ".", ".."} & set(target.split("/")):
            raise ValueError(f"{file.name} has no name that stays within the output's folder")
        if (other := owners.setdefault(target, file)) is not file:
            raise ValueError(f"{other.name} and {file.name} would both be written to {target}")
    return targets
