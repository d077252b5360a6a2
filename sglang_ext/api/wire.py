"""Arrays in JSON: `{"dtype", "shape", "data"}`, with little-endian bytes in base64."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pybase64

# JSON has no minus infinity, so replies carry this in its place.
LOWEST = float(np.finfo(np.float32).min)
# A scoring call travels through a router as the `extra_key` of a `/generate`, after this prefix.
CALL_PREFIX = "_ext_call:"
# numpy has no such type, so an array of it holds the bits under this name.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])


def widen(array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """As float32, of which a bfloat16 is the upper half."""
    out = np.empty(array.shape, np.float32) if out is None else out
    if array.dtype == BFLOAT16:
        np.left_shift(array.view("<u2"), 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = array
    return out


def encode(array: np.ndarray) -> dict[str, Any]:
    name, little = _little(array.dtype)
    data = pybase64.b64encode_as_string(array.astype(little, copy=False).tobytes())
    return {"dtype": name, "shape": list(array.shape), "data": data}


@functools.lru_cache(maxsize=32)
def _little(dtype: np.dtype | str) -> tuple[str, np.dtype]:
    """A type's name, which numpy is slow to find, and its little-endian form."""
    if str(dtype) in ("bfloat16", str(BFLOAT16)):
        return "bfloat16", BFLOAT16
    return np.dtype(dtype).name, np.dtype(dtype).newbyteorder("<")


def decode(encoded: Mapping[str, Any]) -> np.ndarray:
    if encoded.keys() != {"dtype", "shape", "data"} or not isinstance(encoded["dtype"], str):
        raise ValueError('an encoded array has exactly the keys "dtype", "shape" and "data"')
    try:
        data = pybase64.b64decode_as_bytearray(encoded["data"], validate=True)
        return np.frombuffer(data, _little(encoded["dtype"])[1]).reshape(encoded["shape"])
    except (TypeError, ValueError, SyntaxError) as error:
        raise ValueError(f"not a valid encoded array: {error}") from error


def encode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, with each array among its values encoded."""
    return {
        name: encode(value) if isinstance(value, np.ndarray) else value
        for name, value in fields.items()
    }


def decode_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, with each encoded array decoded, and hidden states as float32."""
    found = {
        name: decode(value) if isinstance(value, dict) else value for name, value in fields.items()
    }
    if "hidden_states" in found:
        found["hidden_states"] = widen(found["hidden_states"])
    return found
