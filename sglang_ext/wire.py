"""Arrays in JSON: `{"dtype", "shape", "data"}`, with little-endian bytes in base64."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64

# JSON has no minus infinity, so replies carry this in its place.
LOWEST = float(np.finfo(np.float32).min)
# A scoring call travels through a router as the `extra_key` of a `/generate`, after this prefix.
CALL_PREFIX = "_ext_call:"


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
