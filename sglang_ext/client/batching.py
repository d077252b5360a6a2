"""How a stream of items is cut into calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sglang_ext.api.calls import MAX_ITEMS, MAX_TOKENS, MAX_VALUES

T = TypeVar("T")

# A client does not know the width of a hidden state. A call that proves too large is halved.
_USUAL_WIDTH = 1024
_IMAGE_KEYS = "image_data", "image_url"
# The bytes of an image that weigh as much in a call's body as one token may.
_IMAGE_BYTES = 16
# `size` runs for every item, and a check against `Mapping` is slow.
_LISTS, _MAPPINGS = (list, tuple), (dict, Mapping)
_NESTED = str, *_LISTS, *_MAPPINGS


class Limits(NamedTuple):
    first_items: int  # calls double from this size on
    items: int
    tokens: int
    values: int


LARGEST = Limits(MAX_ITEMS, MAX_ITEMS, MAX_TOKENS, MAX_VALUES)
# For a long run: progress shows early, memory stays small, and a GPU still gets full batches.
STREAMED = Limits(8, 512, 1 << 20, 1 << 23)


def size(value: object, unit: int = 1) -> int:
    """Return the tokens of an item, or of a part of one, at one for `unit` bytes of text."""
    if isinstance(value, str):
        return len(value if value.isascii() else value.encode(errors="replace")) // unit + 1
    if isinstance(value, _LISTS):
        nested = value and type(value[0]) is not int and isinstance(value[0], _NESTED)
        return sum([size(part, unit) for part in value]) if nested else len(value)
    if isinstance(value, _MAPPINGS):
        total = 0
        for key, part in value.items():
            total += size(part, _IMAGE_BYTES if key in _IMAGE_KEYS else unit)
        return total
    return value.size if isinstance(value, np.ndarray) else 1


def width(options: Mapping[str, Any]) -> int:
    """Return how many values a reply holds for each token."""
    top_k, candidates = options.get("top_k"), options.get("candidate_ids")
    states = _USUAL_WIDTH if options.get("return_hidden_states") else 0
    return size(candidates) + states + (top_k if isinstance(top_k, int) and top_k > 0 else 0) or 1


def split(
    items: Iterable[T], tokens: Callable[[T], int], width: int = 1, limits: Limits = STREAMED
) -> Iterator[list[T]]:
    """Yield the items of each call. `tokens` gives an item's length."""
    budget = min(limits.tokens, limits.values // width)
    call: list[T] = []
    most, total = min(limits.first_items, limits.items), 0
    for item in items:
        length = tokens(item)
        if call and total + length > budget:
            yield call
            call, total = [], 0
        call.append(item)
        total += length
        if len(call) == most:
            yield call
            call, most, total = [], min(2 * most, limits.items), 0
    if call:
        yield call
