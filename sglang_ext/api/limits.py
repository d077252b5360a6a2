"""The limits of a scoring call, and how both ends estimate an item's size."""

from collections.abc import Mapping

import numpy as np

# A value is a scored token's top entry, candidate or hidden number, and takes up to 8 bytes.
MAX_ITEMS, MAX_TOKENS, MAX_VALUES, MAX_BODY_BYTES = 2**14, 2**22, 2**26, 2**27
# For one item: its text under `tokenize_only`, and all its images.
MAX_TEXT_BYTES, MAX_PIXELS = 2**25, 50_000_000
_IMAGE_KEYS = "image_data", "image_url"
# The bytes of an image that weigh as much in a call's body as one token may.
_IMAGE_BYTES = 16
# `size` runs for every item, and a check against `Mapping` is slow.
_LISTS, _MAPPINGS = (list, tuple), (dict, Mapping)
_NESTED = str, *_LISTS, *_MAPPINGS


def size(value: object, unit: int = 1, image_unit: int = _IMAGE_BYTES) -> int:
    """Return the tokens of an item, or of a part of one, at one for `unit` bytes of text."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace")) // unit + 1
    if isinstance(value, _LISTS):
        nested = value and isinstance(value[0], _NESTED)
        return sum([size(part, unit, image_unit) for part in value]) if nested else len(value)
    if isinstance(value, _MAPPINGS):
        total = 0
        for key, part in value.items():
            if type(part) is list and part and type(part[0]) is int:
                total += len(part)
            else:
                total += size(part, image_unit if key in _IMAGE_KEYS else unit, image_unit)
        return total
    return value.size if isinstance(value, np.ndarray) else 1
