"""The files to read, from the names of files, folders, globs and zips."""

import glob
import importlib
import os
import posixpath
import re
import sys
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import fsspec

FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet",
    ".pq": "parquet", ".csv": "csv", ".tsv": "tsv", ".txt": "text",
}  # fmt: skip
UNREADABLE = ".xlsx", ".xls", ".ods", ".arrow", ".feather", ".tar", ".tgz"
# What lies beside the data in a folder or a zip: hidden files, notes, and the metadata of a set.
_NOT_DATA = re.compile(
    r"(.*/)?(\..*|_SUCCESS|(readme|license)(\.txt|\.md)?|(dataset_(infos?|dict)|state)\.json)", re.I
)
_PARTITION = re.compile(r"(?<=/)([^/=]+)=([^/]*)(?=/)")
_NAMED_SKIPS = 20
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


class File(NamedTuple):
    path: str
    format: str | None  # None leaves it to the first line
    member: str | None = None  # of a zip
    partitions: tuple[tuple[str, str | None], ...] = ()  # columns from folders such as `lang=en`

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
        with ExitStack() as stack:
            if self.is_pipe:  # fsspec seeks, which a pipe cannot
                source = os.dup(0) if self.path == "-" else self.path
                yield stack.enter_context(open(source, "rb"))
                return
            file = stack.enter_context(fsspec.open(self.path, "rb"))
            if self.member is not None:
                file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
            yield stack.enter_context(compressed(file, self.member or self.path, "rb"))


def compression(name: str) -> str | None:
    is_zstd = name.lower().endswith((".zst", ".zstd"))
    return "zstd" if is_zstd else fsspec.utils.infer_compression(name)


@contextmanager
def compressed(file: IO[bytes], name: str, mode: str) -> Iterator[Any]:
    """Yield the file, through the compression that its name asks for."""
    if (kind := compression(name)) != "zstd":
        with fsspec.compression.compr[kind](file, mode=mode[0]) as stream:
            yield stream
        return
    # The reader that fsspec falls back on takes a file that is cut off for a whole one.
    zstd = importlib.import_module(_ZSTD)
    options = {zstd.DecompressionParameter.window_log_max: 31} if "r" in mode else None
    try:
        with zstd.open(file, mode, options=options) as stream:
            yield stream
    except zstd.ZstdError as error:
        raise ValueError(f"cannot be read: {error}") from None


def suffix(name: str) -> str:
    """Return the suffix that tells a file's format: `.jsonl`, for `a.jsonl.gz`."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if compression(name) else path.suffix


def find(names: Sequence[str], format: str | None, outputs: Collection[str] = ()) -> list[File]:
    """Return the files in the order of `names`. A folder or a glob leaves out the `outputs`."""
    own = "|".join(re.escape(os.path.realpath(output)) for output in outputs)
    is_own = re.compile(rf"({own})(\.(run|lock|partial|parts)\b.*)?").fullmatch
    # Only the folders below those that the names have in common are partitions.
    roots = [os.path.join(name, "") if os.path.isdir(name) else name for name in names]
    common = os.path.commonprefix([re.split(r"[*?\[]", root)[0] for root in roots]).rfind("/") + 1
    files, skipped = [], list[str]()
    for name in names:
        paths = _expand(name, skipped)
        if paths != [name]:
            paths = [path for path in paths if not is_own(os.path.realpath(path))]
        if not paths:
            raise ValueError(f"{name} has no file to score: none ends in {', '.join(FORMATS)}")
        for path in paths:
            found = _PARTITION.findall("/" + path[common:])
            partitions = tuple((unquote(key), _partition(value)) for key, value in found)
            files += [File(path, *each, partitions) for each in _members(path, format, skipped)]
    if skipped := [path for path in dict.fromkeys(skipped) if not is_own(os.path.realpath(path))]:
        named = sorted(skipped, key=lambda path: suffix(path) not in FORMATS)[:_NAMED_SKIPS]
        more = f", and {len(skipped) - len(named)} more" * (len(skipped) > len(named))
        print(f"Not read as data: {', '.join(named)}{more}", file=sys.stderr)
    return files


def _partition(value: str) -> str | None:
    return None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)


def _expand(name: str, skipped: list[str]) -> list[str]:
    if "://" in name:
        return sorted(file.full_name for file in fsspec.open_files(name)) if "*" in name else [name]
    if os.path.isdir(name):
        paths = []
        for entry in sorted(os.listdir(name), key=lambda x: x + "/" * os.path.isdir(f"{name}/{x}")):
            path = os.path.join(name, entry)
            is_data = os.path.isdir(path) or suffix(path) in FORMATS
            if is_data and not _NOT_DATA.fullmatch(entry):
                paths += _expand(path, skipped)
            else:
                skipped.append(path)
        return paths
    if name == "-" or os.path.lexists(name):
        return [name]
    if not (matches := sorted(glob.glob(name, recursive=True))):
        raise FileNotFoundError(f"no file is named {name}")
    # A recursive glob matches a folder and its files both.
    return list(dict.fromkeys(path for match in matches for path in _expand(match, skipped)))


def _members(path: str, format: str | None, skipped: list[str]) -> list[tuple[Any, str | None]]:
    """Return the format and the name of each member of a zip, or of the file itself."""
    if format is None and suffix(path) in UNREADABLE:
        raise ValueError(f"{path}: {suffix(path)} cannot be read; save it as CSV or Parquet")
    own = FORMATS.get(suffix(path))
    if compression(path) != "zip":
        return [(format or own, None)]
    try:
        with fsspec.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            names = sorted(entry.filename for entry in archive.infolist() if not entry.is_dir())
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path}: cannot be read: {error}") from None
    skipped += [f"{path}/{name}" for name in filter(_NOT_DATA.fullmatch, names)]
    data = (name for name in names if not _NOT_DATA.fullmatch(name))
    return [(format or FORMATS.get(suffix(name)) or own, name) for name in data]
