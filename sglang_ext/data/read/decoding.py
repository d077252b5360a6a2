"""A file's bytes as text."""

import codecs
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import webencodings

_DAMAGED = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" decodes it
_LONGEST_PIECE = 1 << 20


def encoding(name: str) -> Any:
    """Return the encoding with this name on the web, or in Python."""
    try:
        found = webencodings.lookup(name) or webencodings.Encoding(name, codecs.lookup(name))
        "a".encode(found.codec_info.name)  # refuses codecs such as hex
    except LookupError:
        raise ValueError(f"--encoding: {name} is not a known encoding") from None
    return found


def pieces(file: Any, name: str) -> Generator[str, None, None]:
    """Yield each line with its end, and a very long one in pieces. A BOM overrides `name`."""
    file, line = file if hasattr(file, "peek") else io.BufferedReader(file), 1
    try:
        _, used = webencodings.decode(file.peek(3)[:3], encoding(name))
        with io.TextIOWrapper(file, used.codec_info.name, "surrogateescape", newline="") as text:
            while piece := text.readline(_LONGEST_PIECE):
                # UTF-16 without a BOM is valid UTF-8, in which every other character is a NUL.
                if "\0" in piece or (not piece.isascii() and _BAD_BYTE.search(piece)):
                    raise ValueError(f"line {line}: not {used.name} text; see --encoding")
                yield piece.removeprefix("\ufeff") if line == 1 else piece
                line += piece[-1] in "\r\n"
    except UnicodeError:
        raise ValueError(f"line {line} or later: not {used.name} text; see --encoding") from None
    except _DAMAGED as error:
        raise ValueError(f"line {line}: cannot be read: {error}") from None


def lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yield whole lines, with their ends."""
    begun = ""
    for piece in pieces:
        begun += piece
        if piece.endswith(("\n", "\r")):
            yield begun
            begun = ""
    yield begun
