import base64
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays, floating_dtypes, integer_dtypes

from sglang_ext import wire


@given(arrays(integer_dtypes() | floating_dtypes(), array_shapes(min_side=0, max_dims=2)))
def test_an_array_survives(array):
    np.testing.assert_array_equal(wire.decode(wire.encode(array.T)), array.T)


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
