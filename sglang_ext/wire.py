"""Arrays in JSON: `{"dtype", "shape", "data"}`, with little-endian bytes in base64."""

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
_PIECE_BYTES = 1 << 20
_dumps = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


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


def json_pieces(value: Any) -> Iterator[bytes]:
    """`value` as JSON, about a megabyte at a time: orjson holds the GIL for all of a call."""
    piece = bytearray()
    for part in _json_parts(value):
        piece += part
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _json_parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"") + orjson.dumps(name) + b":"
            yield from _json_parts(member)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for index, member in enumerate(value):
            yield b"," if index else b""
            yield from _json_parts(member)
        yield b"]"
    elif isinstance(value, np.ndarray) and value.nbytes > _PIECE_BYTES:
        rows = max(1, _PIECE_BYTES // value[0].nbytes)
        for start in range(0, len(value), rows):
            yield (b"," if start else b"[") + _dumps(value[start : start + rows])[1:-1]
        yield b"]"
    else:
        yield _dumps(value)


def decode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: decode(value) if isinstance(value, dict) else value for name, value in fields.items()
    }
