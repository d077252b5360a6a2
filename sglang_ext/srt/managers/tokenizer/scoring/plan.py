"""Step 2: which items go to SGLang together, in what order, and to which replica."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from sglang_ext.srt.compat.api import get_schedule
from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.tokenizer.scoring import packs, priming
from sglang_ext.srt.managers.tokenizer.scoring.call import Call, Sequences

# A request is sent without a pause, so it must be short enough not to hold up the event loop.
_REQUEST_ITEMS = 64
# So many items of one context go to one replica. More would leave the other replicas idle.
_GROUP_ITEMS = 16


class Request(NamedTuple):
    """One request to SGLang: a pack, or else a batch with a prompt for each item."""

    items: list[int]
    replica: int | None = None  # None leaves the choice to SGLang
    pack: packs.Pack | None = None
    prefixes: priming.Prefixes = []  # noqa: RUF012 - to put in the replica's prefix cache first


def chunk_tokens() -> int:
    """Return the most tokens that a scheduler prefills at once."""
    chunk = get_schedule().chunked_prefill_size or 0
    return chunk if chunk > 0 else get_schedule().max_prefill_tokens


def queue_size() -> int:
    """Return the most prompts that may wait. SGLang turns further ones away."""
    return get_schedule().max_queued_requests or sys.maxsize


def plan(call: Call, limits: PackLimits, replicas: int) -> list[Request]:
    """Return requests for the items that have no result yet."""
    left = np.array([result is None for result in call.results])
    requests = [Request([index]) for index in call.images if left[index]]
    left[list(call.images)] = False
    for turn, pack in enumerate(_packs(call, left, limits) if limits.tokens else ()):
        left[pack.items] = False
        request = Request(pack.items.tolist(), pack=pack)
        if limits.has_cache and pack.common >= packs.LONG_ROOT:
            prefix = call.sequences[request.items[0]][0][: pack.common]
            key = prefix[: len(prefix) // packs.LONG_ROOT * packs.LONG_ROOT].tobytes()
            replica = turn % replicas if replicas > 1 else None
            request = request._replace(replica=replica, prefixes=[{key: prefix}])
        requests.append(request)
    if limits.states and left.any():
        return requests + list(_primed(call.sequences, np.flatnonzero(left), limits, replicas))
    lanes = _lanes(call.sequences, np.flatnonzero(left).tolist(), replicas)
    batches = (_batches(call.sequences, items, replica) for replica, items in lanes.items())
    return requests + list(filter(None, chain.from_iterable(zip_longest(*batches))))


def _packs(call: Call, left: np.ndarray, limits: PackLimits) -> list[packs.Pack]:
    """The items of a pack have results of one shape, so equally many candidates."""
    widths = np.zeros(len(left), np.int64)
    widths[list(call.candidates)] = [own.shape[1] for own in call.candidates.values()]
    kinds = (np.flatnonzero(left & (widths == width)) for width in np.unique(widths))
    return [x for items in kinds for x in packs.plan(call.sequences, items, limits, call.guidance)]


def _primed(
    sequences: Sequences, items: np.ndarray, limits: PackLimits, replicas: int
) -> Iterator[Request]:
    items, shared, _ = packs.by_context(sequences, items)
    batches = priming.batches(sequences, items, shared, limits, min(queue_size(), _REQUEST_ITEMS))
    for turn, (batch, prefixes) in enumerate(batches):
        replica = turn % replicas if replicas > 1 and prefixes else None
        yield Request(batch, replica, prefixes=prefixes)


def _lanes(sequences: Sequences, items: list[int], replicas: int) -> dict[int | None, list[int]]:
    """Put the items of a context side by side on a replica, whose prefix cache serves them all."""
    groups: dict[bytes, list[int]] = defaultdict(list)
    for item in items:
        groups[sequences[item][0][: sequences.starts[item]].tobytes()].append(item)
    lanes: dict[int | None, list[int]] = defaultdict(list)
    turn = 0
    for context, group in groups.items():
        pinned = replicas > 1 and bool(context) and len(group) > 1
        for start in range(0, len(group), _GROUP_ITEMS):
            lanes[turn % replicas if pinned else None] += group[start : start + _GROUP_ITEMS]
            turn += pinned
    return lanes


def _batches(sequences: Sequences, items: list[int], replica: int | None) -> Iterator[Request]:
    """Cut off a chunk's worth at a time, so the model starts while the rest is still being sent."""
    enough, most = chunk_tokens(), min(queue_size(), _REQUEST_ITEMS)
    start = tokens = 0
    for stop, fed in enumerate(sequences.fed[items].tolist(), 1):
        tokens += fed
        if tokens >= enough or stop - start == most or stop == len(items):
            yield Request(items[start:stop], replica)
            start, tokens = stop, 0
