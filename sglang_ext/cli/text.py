"""A file's bytes as text."""

import codecs
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

import webencodings

_DAMAGED = OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
# No valid text decodes to a lone surrogate, so one can mark bad bytes until their line is known.
_BAD_BYTES = "\udc00"
codecs.register_error("sglang_ext.mark", lambda error: (_BAD_BYTES, error.end))


def encoding(name: str) -> Any:
    """By its name on the web, or in Python."""
    try:
        return webencodings.lookup(name) or webencodings.Encoding(name, _text_codec(name))
    except LookupError:
        raise ValueError(f"--encoding: {name} is not a known encoding") from None


def _text_codec(name: str) -> codecs.CodecInfo:
    "a".encode(name)  # refuses codecs such as hex
    return codecs.lookup(name)


def chunks(file: IO[bytes], name: str) -> Iterator[str]:
    """A BOM overrides the encoding `name`. The text before a fault comes first, then its error."""
    read, line, ends = getattr(file, "read1", file.read), 1, _line_ends()
    wanted = encoding(name)
    try:
        parts = iter(partial(read, 1 << 16), b"")
        decoded, used = webencodings.iter_decode(parts, wanted, errors="sglang_ext.mark")
        for chunk in decoded:
            good = chunk.partition(_BAD_BYTES)[0].partition("\0")[0]
            line += ends.decode(good, final=good != chunk).count("\n")
            yield good
            if good != chunk:
                raise ValueError(f"line {line}: not {used.name} text; see --encoding")
    except _DAMAGED as error:
        raise ValueError(f"line {line}: cannot be read: {error}") from None


def lines(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Those that are not blank. They end at LF, CRLF or CR, and at no other break of Unicode."""
    ends, begun, numbers = _line_ends(), list[str](), itertools.count(1)
    for chunk in itertools.chain(chunks, ["\n"]):
        *whole, rest = ends.decode(chunk).split("\n")
        for end, number in zip(whole, numbers, strict=False):
            line, begun = "".join([*begun, end]), []
            if line.strip():
                yield number, line
        begun.append(rest)


def _line_ends() -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(None, translate=True)
