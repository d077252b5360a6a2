"""The limits of a scoring call, and how a stream of items is cut into calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

# A value is a scored token's top entry or candidate, and takes up to 8 bytes.
MAX_ITEMS, MAX_TOKENS, MAX_VALUES, MAX_BODY_BYTES = 2**14, 2**22, 2**26, 2**27
_IMAGE_KEYS = "image_data", "image_url"
# The bytes of an image that weigh as much in a call's body as one token may.
_IMAGE_BYTES = 16


class TooLarge(ValueError):
    """A call is over a limit that smaller calls may meet."""


class Limits(NamedTuple):
    first_items: int  # calls double from this size on
    items: int
    tokens: int
    values: int


LARGEST = Limits(MAX_ITEMS, MAX_ITEMS, MAX_TOKENS, MAX_VALUES)
# For a long run: progress shows early, memory stays small, and a GPU still gets full batches.
STREAMED = Limits(8, 512, 1 << 20, 1 << 23)


def size(value: object, unit: int = 1, image_unit: int = _IMAGE_BYTES) -> int:
    """About the most tokens that an item, or a part of one, can have: one for each byte."""
    if isinstance(value, str):
        return len(value.encode(errors="replace")) // unit + 1
    if isinstance(value, Mapping):
        return sum(
            size(v, image_unit if k in _IMAGE_KEYS else unit, image_unit) for k, v in value.items()
        )
    if isinstance(value, list | tuple):
        nested = value and isinstance(value[0], str | Mapping | list | tuple)
        return sum(size(part, unit, image_unit) for part in value) if nested else len(value)
    return value.size if isinstance(value, np.ndarray) else 1


def width(options: Mapping[str, Any]) -> int:
    """The values that a reply holds for each token."""
    top_k, candidates = options.get("top_k"), options.get("candidate_ids")
    return size(candidates) + (top_k if isinstance(top_k, int) and top_k > 0 else 0) or 1


def split(
    items: Iterable[T], tokens: Callable[[T], int], width: int = 1, limits: Limits = STREAMED
) -> Iterator[list[T]]:
    """`tokens` gives an item's length."""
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
