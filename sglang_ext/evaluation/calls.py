"""Cuts a stream of items into calls."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# Calls grow from the first size to the last: progress shows early, and a GPU still gets full
# batches. All of these lie well below a server's limits.
_FIRST, MAX_ITEMS, MAX_TOKENS, MAX_VALUES = 8, 512, 1 << 20, 1 << 23


def split(
    items: Iterable[T], tokens: Callable[[T], int], width: int = 1, most: int = MAX_ITEMS
) -> Iterator[list[T]]:
    """`tokens` bounds an item's length, and a reply holds `width` values for each token."""
    budget = min(MAX_TOKENS, MAX_VALUES // width)
    call: list[T] = []
    limit, total = min(_FIRST, most), 0
    for item in items:
        size = tokens(item)
        if call and total + size > budget:
            yield call
            call, total = [], 0
        call.append(item)
        total += size
        if len(call) == limit:
            yield call
            call, limit, total = [], min(2 * limit, most, MAX_ITEMS), 0
    if call:
        yield call
