"""Replies that are written in pieces, so that other routes answer in between."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse

PIECE_BYTES = 1 << 20
_SLICE_VALUES = 1 << 13
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)

# True within a `/generate` whose reply goes through `response`, and so may hold lazy lists.
in_pieces = ContextVar("in_pieces", default=False)


def response(content: Any, status_code: int = 200) -> Response:
    """A reply of one piece goes at once. Starlette draws further pieces in a thread."""
    pieces = split(content)
    first = next(pieces)
    if len(first) < PIECE_BYTES:
        return Response(first, status_code, media_type="application/json")
    return StreamingResponse(chain([first], pieces), status_code, media_type="application/json")


class LazyList(ABC):
    """A JSON list whose members are made only as it is written."""

    @abstractmethod
    def slices(self) -> Iterator[list[Any]]: ...


def row_slices(array: np.ndarray) -> Iterator[slice]:
    """Return runs of rows that take a few milliseconds each to write."""
    rows = max(1, _SLICE_VALUES * len(array) // max(1, array.size))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def split(value: Any) -> Iterator[bytes]:
    """Yield `value` as JSON, a piece at a time: orjson holds the GIL for all of a call.

    Only the last piece is shorter than `PIECE_BYTES`.
    """
    piece = bytearray()
    for part in _json_parts(value):
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _json_parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"") + _dumps({name: 0})[1:-2]
            yield from _json_parts(member)
        yield b"}"
    elif isinstance(value, list) and value and all(isinstance(member, dict) for member in value):
        for index, member in enumerate(value):
            yield b"," if index else b"["
            if all(map(_is_small, member.values())):
                yield _dumps(member)
            else:
                yield from _json_parts(member)
        yield b"]"
    elif isinstance(value, LazyList):
        yield from _joined(value.slices())
    elif isinstance(value, np.ndarray) and value.size > _SLICE_VALUES:
        yield from _joined(value[rows] for rows in row_slices(value))
    else:
        yield _dumps(value)


def _is_small(value: Any) -> bool:
    """Tell a scalar or a short array, of which a reply may have thousands, from a large value."""
    if isinstance(value, np.ndarray):
        return value.size <= _SLICE_VALUES
    if isinstance(value, dict):
        return isinstance(data := value.get("data"), str) and len(data) <= PIECE_BYTES
    return not isinstance(value, (list, LazyList))


def _joined(slices: Iterator[Any]) -> Iterator[bytes]:
    yield b"["
    for index, members in enumerate(filter(len, slices)):
        yield (b"," if index else b"") + _dumps(members)[1:-1]
    yield b"]"
