"""Arrays as little-endian bytes: in JSON as `{"dtype", "shape", "data"}`, and in MessagePack."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64
from msgspec import msgpack

from sglang_ext.api.results import ARRAYS

# JSON has no minus infinity, so replies carry this in its place.
LOWEST = float(np.finfo(np.float32).min)
# A scoring call travels through a router as the `extra_key` of a `/generate`, after this prefix.
CALL_PREFIX = "_ext_call:"
# numpy has no such type, so an array of it holds the bits under this name.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
MSGPACK = "application/vnd.msgpack"
# There an array is an extension. Its code is its type, and it begins with its rows and columns.
_TYPES = np.dtype("<i4"), np.dtype("<f4"), np.dtype("<f2"), BFLOAT16
_CODES, _SHAPE = {dtype: code for code, dtype in enumerate(_TYPES)}, struct.Struct("<2i")


def widen(array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the array as float32. A bfloat16 is the upper half of one."""
    out = np.empty(array.shape, np.float32) if out is None else out
    if array.dtype == BFLOAT16:
        np.left_shift(array.view("<u2"), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = array
    return out


def finite(array: np.ndarray) -> np.ndarray:
    """Return a contiguous array, with the lowest float32 in place of minus infinity."""
    if array.dtype == np.float32 and array.size and not array.min() >= LOWEST:
        array = np.maximum(array, LOWEST)
    return np.ascontiguousarray(array)


def encode(array: np.ndarray) -> dict[str, Any]:
    dtype = array.dtype.newbyteorder("<")
    data = pybase64.b64encode_as_string(array.astype(dtype, copy=False).tobytes())
    name = dtype.names[0] if dtype.names else dtype.type.__name__
    return {"dtype": name, "shape": list(array.shape), "data": data}


def decode(encoded: Mapping[str, Any]) -> np.ndarray:
    if encoded.keys() != {"dtype", "shape", "data"} or not isinstance(encoded["dtype"], str):
        raise ValueError('an encoded array has exactly the keys "dtype", "shape" and "data"')
    try:
        data = pybase64.b64decode_as_bytearray(encoded["data"], validate=True)
        dtype = BFLOAT16 if (name := encoded["dtype"]) == "bfloat16" else np.dtype(name)
        return np.frombuffer(data, dtype.newbyteorder("<")).reshape(encoded["shape"])
    except (TypeError, ValueError, SyntaxError) as error:
        raise ValueError(f"not a valid encoded array: {error}") from error


def encode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with each array among its values encoded."""
    return {
        name: encode(value) if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
    }


def decode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` with each encoded array decoded, and hidden states as float32."""
    found = {
        name: decode(value) if name in ARRAYS and isinstance(value, dict) else value
        for name, value in fields.items()
    }
    if "hidden_states" in found:
        found["hidden_states"] = widen(found["hidden_states"])
    return found


def pack(reply: Mapping[str, Any]) -> bytes:
    def extension(array: np.ndarray) -> msgpack.Ext:
        shape = _SHAPE.pack(len(array), array.shape[1] if array.ndim == 2 else -1)
        return msgpack.Ext(_CODES[array.dtype], shape + array.tobytes())

    return msgpack.encode(reply, enc_hook=extension)


def unpack(content: bytes) -> dict[str, Any]:
    """Return a reply whose arrays own their memory. Narrow floats become float32."""

    def array(code: int, data: memoryview) -> np.ndarray:
        rows, columns = _SHAPE.unpack_from(data)
        view = np.ndarray(rows if columns < 0 else (rows, columns), _TYPES[code], data, _SHAPE.size)
        return view.copy() if view.itemsize == 4 else widen(view)

    return msgpack.decode(content, ext_hook=array)
