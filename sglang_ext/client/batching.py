"""How a stream of items is cut into calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from sglang_ext.api.limits import MAX_ITEMS, MAX_TOKENS, MAX_VALUES, size

T = TypeVar("T")

# A client does not know the width of a hidden state. A call that proves too large is halved.
_USUAL_WIDTH = 1024


class Limits(NamedTuple):
    first_items: int  # calls double from this size on
    items: int
    tokens: int
    values: int


LARGEST = Limits(MAX_ITEMS, MAX_ITEMS, MAX_TOKENS, MAX_VALUES)
# For a long run: progress shows early, memory stays small, and a GPU still gets full batches.
STREAMED = Limits(8, 512, 1 << 20, 1 << 22)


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
