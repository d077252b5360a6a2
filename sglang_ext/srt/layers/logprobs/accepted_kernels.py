"""The Triton kernel of `accepted_rows`."""

import triton
import triton.language as tl


@triton.jit
def _kept(
    starts: tl.tensor, counts: tl.tensor, request: tl.tensor, inside: tl.tensor, KEPT: tl.constexpr
) -> tl.tensor:
    length = tl.load(starts + request + 1, inside, 0) - tl.load(starts + request, inside, 0)
    count = tl.minimum(tl.maximum(tl.load(counts + request, inside, 0), 0), length)
    return tl.maximum(count if KEPT else length - count, 0).to(tl.int32)


@triton.jit(
    do_not_specialize=["requests", "capacity"],
    do_not_specialize_on_alignment=["starts", "counts"],
)
def list_accepted(
    starts: tl.tensor,
    counts: tl.tensor,
    cu_kept: tl.tensor,
    indices: tl.tensor,
    requests: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
    KEPT: tl.constexpr = False,
) -> None:
    """A program per request, and one more for the padding. `counts` are rejected rows, or KEPT.

    Each sums what the requests before it keep: a few cached loads, in place of a second launch.
    """
    request, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros([BLOCK], tl.int32)
    for start in range(0, request, BLOCK):
        before += _kept(starts, counts, start + lanes, start + lanes < request, KEPT)
    first = tl.sum(before)
    tl.store(cu_kept + request, first)

    real = request < requests
    stop = tl.where(
        real, tl.minimum(first + _kept(starts, counts, request, real, KEPT), capacity), capacity
    )
    shift = tl.load(starts + request) - first
    for start in range(first, stop, BLOCK):
        place = start + lanes
        tl.store(indices + place, tl.where(real, place + shift, -1), place < stop)
