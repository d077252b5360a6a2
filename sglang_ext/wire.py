"""Arrays in JSON: `{"dtype", "shape", "data"}`, with little-endian bytes in base64."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import orjson
import pybase64

# JSON has no minus infinity, so replies carry this in its place.
LOWEST = float(np.finfo(np.float32).min)
# A scoring call travels through a router as the `extra_key` of a `/generate`, after this prefix.
CALL_PREFIX = "_ext_call:"
PIECE_BYTES = 1 << 20
_SLICE_VALUES = 1 << 13
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def encode(array: np.ndarray) -> dict[str, Any]:
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    data = pybase64.b64encode_as_string(little.tobytes())
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": data}


def decode(encoded: Mapping[str, Any]) -> np.ndarray:
    if encoded.keys() != {"dtype", "shape", "data"} or not isinstance(encoded["dtype"], str):
        raise ValueError('an encoded array has exactly the keys "dtype", "shape" and "data"')
    try:
        data = pybase64.b64decode_as_bytearray(encoded["data"], validate=True)
        dtype = np.dtype(encoded["dtype"]).newbyteorder("<")
        return np.frombuffer(data, dtype).reshape(encoded["shape"])
    except (TypeError, ValueError, SyntaxError) as error:
        raise ValueError(f"not a valid encoded array: {error}") from error


def encode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, with each array among its values encoded."""
    return {
        name: encode(value) if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
    }


def decode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: decode(value) if isinstance(value, dict) else value for name, value in fields.items()
    }


class LazyList(ABC):
    """A JSON list whose members are made only as it is written."""

    @abstractmethod
    def slices(self) -> Iterator[list[Any]]: ...


def row_slices(array: np.ndarray) -> Iterator[slice]:
    """Runs of rows that take a few milliseconds each to write."""
    rows = max(1, _SLICE_VALUES * len(array) // max(1, array.size))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def json_pieces(value: Any) -> Iterator[bytes]:
    """`value` as JSON, a piece at a time: orjson holds the GIL for all of a call.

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
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, member in enumerate(value):
            yield b"," if index else b"["
            yield from _json_parts(member)
        yield b"]"
    elif isinstance(value, LazyList):
        yield from _joined(value.slices())
    elif isinstance(value, np.ndarray) and value.size > _SLICE_VALUES:
        yield from _joined(value[rows] for rows in row_slices(value))
    else:
        yield _dumps(value)


def _joined(slices: Iterator[Any]) -> Iterator[bytes]:
    yield b"["
    for index, members in enumerate(filter(len, slices)):
        yield (b"," if index else b"") + _dumps(members)[1:-1]
    yield b"]"
