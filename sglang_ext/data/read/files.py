"""The files to read, from the names of files, folders, globs and zips."""

import glob
import importlib
import json
import os
import posixpath
import re
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePath
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import fsspec

FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet",
    ".pq": "parquet", ".csv": "csv", ".tsv": "tsv", ".txt": "text", ".arrow": "arrow",
    ".feather": "arrow",
}  # fmt: skip
UNREADABLE = ".xlsx", ".xls", ".ods", ".tar", ".tgz"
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
    relative: str = ""  # its path below the folder that all inputs have in common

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


def find(
    names: Sequence[str],
    format: str | None,
    outputs: Collection[str] = (),
    split: str | None = None,
) -> list[File]:
    """Return the files in the order of `names`. A folder or a glob leaves out the `outputs`."""
    own = "|".join(re.escape(absolute(output, os.path.realpath)) for output in outputs)
    pattern = re.compile(rf"({own or '(?!)'})(\.(run|lock|partial|parts)\b.*|/.*)?")

    def is_own(path: str) -> object:
        return pattern.fullmatch(absolute(path, os.path.realpath))

    walk, roots, paths = _Walk(split), [], []
    for name in names:
        with reaching(name):
            found = walk.expand(name)
        is_glob = found != [name] and not _is_folder(name)
        root = absolute(name) + "/" * (found != [name] and not is_glob)
        roots.append(re.split(r"[*?\[]", root)[0] if is_glob else root)
        paths += (found := found if found == [name] else [x for x in found if not is_own(x)])
        if not found:
            raise ValueError(
                f"{name} has no file to score outside the output: none ends in {', '.join(FORMATS)}"
            )
    if split and not walk.has_splits:
        raise ValueError("--split needs a folder that datasets' save_to_disk wrote, with splits")
    # Only the folders below those that the names have in common are partitions.
    files, common = [], os.path.commonprefix(roots).rfind("/") + 1
    for path in paths:
        relative = absolute(path)[common:]
        pairs = _PARTITION.findall("/" + relative)
        partitions = tuple((unquote(key), _partition(value)) for key, value in pairs)
        members = _members(path, format, walk.skipped)
        files += [File(path, *each, partitions, relative) for each in members]
    if skipped := [path for path in dict.fromkeys(walk.skipped) if not is_own(path)]:
        named = sorted(skipped, key=lambda path: suffix(path) not in FORMATS)[:_NAMED_SKIPS]
        more = f", and {len(skipped) - len(named)} more" * (len(skipped) > len(named))
        print(f"Not read as data: {', '.join(named)}{more}", file=sys.stderr)
    return files


def absolute(name: str, resolve: Callable[[str], str] = os.path.abspath) -> str:
    if "://" not in name:
        return resolve(name)
    with reaching(name):
        system, path = fsspec.core.url_to_fs(name)
    return (
        resolve(path) if "local" in system.protocol else system.unstrip_protocol(path.rstrip("/"))
    )


def size(name: str) -> int | None:
    """Return a file's bytes, or None if it is not there."""
    system, path = fsspec.core.url_to_fs(name)
    with suppress(FileNotFoundError):
        return system.size(path)
    return None


@contextmanager
def reaching(name: str) -> Iterator[None]:
    """Each store's library has errors of its own, such as for missing credentials."""
    try:
        yield
    except (OSError, ValueError):
        raise
    except Exception as error:
        raise OSError(f"cannot reach {name}: {error}") from error


def _partition(value: str) -> str | None:
    return None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)


def _is_folder(name: str) -> bool:
    if "://" not in name or name.startswith(("http://", "https://")):
        return os.path.isdir(name)
    system, path = fsspec.core.url_to_fs(name)
    return "*" not in name and suffix(name) not in FORMATS and system.isdir(path)


class _Walk:
    def __init__(self, split: str | None) -> None:
        self.split, self.has_splits, self.skipped = split, False, list[str]()

    def expand(self, name: str) -> list[str]:
        if _is_folder(name):
            return self._folder(name)
        if "://" in name:
            return sorted(x.full_name for x in fsspec.open_files(name)) if "*" in name else [name]
        if name == "-" or os.path.lexists(name):
            return [name]
        if not (matches := sorted(glob.glob(name, recursive=True))):
            raise FileNotFoundError(f"no file is named {name}")
        # A recursive glob matches a folder and its files both.
        return list(dict.fromkeys(path for match in matches for path in self.expand(match)))

    def _folder(self, name: str) -> list[str]:
        entries = _entries(name)
        if "dataset_dict.json" in entries:
            splits, self.has_splits = _saved(name, "dataset_dict.json", "splits"), True
            if (split := self.split or (splits[0] if len(splits) == 1 else None)) not in splits:
                raise ValueError(f"{name} needs a --split, one of: {', '.join(splits)}")
            return self._folder(posixpath.join(name, str(split)))
        if "state.json" in entries and any(entry.endswith(".arrow") for entry in entries):
            # Other Arrow files there are the caches of `map`.
            saved = _saved(name, "state.json", "_data_files")
            return [posixpath.join(name, each["filename"]) for each in saved]
        paths = []
        for entry in sorted(entries, key=lambda entry: entry + "/" * entries[entry]):
            path = posixpath.join(name, entry)
            if _NOT_DATA.fullmatch(entry) or not (entries[entry] or suffix(path) in FORMATS):
                self.skipped.append(path)
            else:
                paths += self._folder(path) if entries[entry] else [path]
        return paths


def _entries(folder: str) -> dict[str, bool]:
    """Return each name in a folder, and whether that is a folder too."""
    if "://" not in folder:
        return {entry.name: entry.is_dir() for entry in os.scandir(folder)}
    system, path = fsspec.core.url_to_fs(folder)
    listed = (x for x in system.ls(path, detail=True) if x["name"].rstrip("/") != path.rstrip("/"))
    return {PurePath(x["name"]).name: x["type"] == "directory" for x in listed}


def _saved(folder: str, name: str, key: str) -> Any:
    with fsspec.open(path := posixpath.join(folder, name), "rb") as file:
        try:
            return json.load(file)[key]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not as datasets' save_to_disk writes it") from None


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
    if not (data := [name for name in names if not _NOT_DATA.fullmatch(name)]):
        raise ValueError(f"{path} has no file to score")
    return [(format or FORMATS.get(suffix(name)) or own, name) for name in data]
