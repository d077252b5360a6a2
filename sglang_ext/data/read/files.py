"""The files to read, from the names of files, folders, globs and zips."""

import glob
import os
import posixpath
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, NamedTuple

import fsspec

FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet",
    ".pq": "parquet", ".csv": "csv", ".tsv": "tsv", ".txt": "text",
}  # fmt: skip
UNREADABLE = ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".tar", ".tgz"
# What lies beside the data in a folder or a zip: hidden files, notes, and the metadata of a set.
_NOT_DATA = re.compile(
    r"(.*/)?([._].*|(readme|license)(\.\w+)?|(dataset_(infos?|dict)|state)\.json)", re.IGNORECASE
)


class File(NamedTuple):
    path: str
    format: str | None  # None leaves it to the first line
    member: str | None = None  # of a zip

    @property
    def name(self) -> str:
        if self.path == "-":
            return "standard input"
        return self.path if self.member is None else f"{self.path}/{self.member}"

    @property
    def folder(self) -> str:
        """The folder to which the paths of its images are relative."""
        return "" if self.is_pipe else posixpath.dirname(self.path)

    @property
    def is_pipe(self) -> bool:
        return self.path == "-" or (os.path.exists(self.path) and not os.path.isfile(self.path))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.is_pipe:  # fsspec seeks, which a pipe cannot
            with open(0 if self.path == "-" else self.path, "rb", closefd=self.path != "-") as file:
                yield file
        elif self.member is None:
            with fsspec.open(self.path, "rb", compression="infer") as file:
                yield file
        else:
            with (
                fsspec.open(self.path, "rb") as file,
                zipfile.ZipFile(file) as archive,
                archive.open(self.member) as member,
            ):
                yield member


def suffix(name: str) -> str:
    """Return the suffix that tells a file's format: `.jsonl`, for `a.jsonl.gz`."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if fsspec.utils.infer_compression(name) else path.suffix


def find(names: Sequence[str], format: str | None, outputs: Collection[str] = ()) -> list[File]:
    """Return the files in the order of `names`. A folder or a glob leaves out the `outputs`."""
    own = {os.path.realpath(output) for output in outputs}
    files = []
    for name in names:
        paths = _expand(name)
        if paths != [name]:
            paths = [path for path in paths if os.path.realpath(path) not in own]
        if not paths:
            raise ValueError(f"{name} has no file to score: none ends in {', '.join(FORMATS)}")
        files += [file for path in paths for file in _members(path, format)]
    return files


def _expand(name: str) -> list[str]:
    if "://" in name:
        if "*" not in name:
            return [name]
        return sorted(file.full_name for file in fsspec.open_files(name))
    if os.path.isdir(name):
        inside = glob.glob("**", root_dir=name, recursive=True)
        paths = [os.path.join(name, path) for path in sorted(inside) if _is_data(path)]
        return list(filter(os.path.isfile, paths))
    if name == "-" or os.path.exists(name):
        return [name]
    if not (matches := sorted(glob.glob(name, recursive=True))):
        raise FileNotFoundError(f"no file is named {name}")
    # A recursive glob matches a folder and its files both.
    return list(dict.fromkeys(os.path.normpath(p) for match in matches for p in _expand(match)))


def _is_data(path: str) -> bool:
    return suffix(path) in FORMATS and not _NOT_DATA.fullmatch(path)


def _members(path: str, format: str | None) -> list[File]:
    if format is None and suffix(path) in UNREADABLE:
        raise ValueError(f"{path}: {suffix(path)} cannot be read; save it as CSV or Parquet")
    own = FORMATS.get(suffix(path))
    if fsspec.utils.infer_compression(path) != "zip":
        return [File(path, format or own)]
    try:
        with fsspec.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            members = sorted(entry.filename for entry in archive.infolist() if not entry.is_dir())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path}: cannot be read: {error}") from None
    members = [member for member in members if not _NOT_DATA.fullmatch(member)]
    return [File(path, format or FORMATS.get(suffix(name)) or own, name) for name in members]
