import base64
import json
import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes
from msgspec import msgpack

from sglang_ext.api import wire
from sglang_ext.srt.managers.tokenizer import json_pieces


@given(arrays(integer_dtypes() | floating_dtypes(), array_shapes(min_side=0, max_dims=2)))
def test_an_array_survives(array):
    np.testing.assert_array_equal(wire.decode(wire.encode(array.T)), array.T)


@given(st.lists(arrays(st.sampled_from(["i4", "f4", "f2"]), array_shapes(min_side=0, max_dims=2))))
def test_a_reply_survives_in_msgpack(sent):
    reply = wire.unpack(wire.pack({"results": [{"a": array.T, "b": 1} for array in sent]}))
    for result, array in zip(reply["results"], sent, strict=True):
        wide = array.T.astype("i4" if array.dtype == "i4" else "f4")
        np.testing.assert_array_equal(result["a"], wide, strict=True)
        assert result["b"] == 1 and result["a"].flags.owndata


def test_an_array_in_msgpack_has_its_type_and_shape():
    halves = np.array([[0x3F80, 0xC000]], "u2").view(wire.BFLOAT16)
    packed = wire.pack({"ids": np.array([7], "i4"), "states": halves})
    assert msgpack.decode(packed) == {
        "ids": msgpack.Ext(0, struct.pack("<3i", 1, -1, 7)),
        "states": msgpack.Ext(3, struct.pack("<2i2H", 1, 2, 0x3F80, 0xC000)),
    }
    assert wire.unpack(packed)["states"].tolist() == [[1, -2]]


def test_bytes_are_little_endian():
    data = base64.b64encode(struct.pack("<2i", 1, 258)).decode()
    assert wire.encode(np.array([[1, 258]], ">i4")) == {
        "dtype": "int32",
        "shape": [1, 2],
        "data": data,
    }


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "object"},
        {"dtype": "what"},
        {"dtype": 4},
        {"shape": [3]},
        {"shape": "x"},
        {"data": "*"},
        {"data": 1},
        {"more": 1},
    ],
)
def test_a_bad_array_is_a_value_error(change):
    with pytest.raises(ValueError, match="encoded array"):
        wire.decode(wire.encode(np.arange(2)) | change)


class Slices(json_pieces.LazyList):
    def __init__(self, parts):
        self.parts = parts

    def slices(self):
        return iter(self.parts)


def plain(value):
    is_lazy = isinstance(value, Slices)
    return [member for part in value.parts for member in part] if is_lazy else value.tolist()


scalars = st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=2)
leaves = (
    scalars
    | st.lists(scalars, max_size=3)
    | st.lists(st.lists(scalars, max_size=2), max_size=4).map(Slices)
    | arrays("i4", array_shapes(min_side=0, max_dims=2))
)


def containers(inner):
    objects = st.dictionaries(st.text('ab"', max_size=2) | st.integers(0, 3), inner, max_size=3)
    return objects | st.lists(objects, max_size=3)


@given(st.recursive(leaves, containers, max_leaves=8), st.integers(1, 40), st.integers(1, 9))
def test_pieces_join_to_the_json(value, piece_bytes, slice_values):
    with mock.patch.multiple(json_pieces, PIECE_BYTES=piece_bytes, _SLICE_VALUES=slice_values):
        pieces = list(json_pieces.split(value))
    assert json.loads(b"".join(pieces)) == json.loads(json.dumps(value, default=plain))
    assert all(len(piece) >= piece_bytes for piece in pieces[:-1])
    assert len(pieces[-1]) < piece_bytes
