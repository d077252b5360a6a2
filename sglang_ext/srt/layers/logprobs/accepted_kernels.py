"""The Triton kernel of `accepted_rows`."""

import triton
import triton.language as tl


@triton.jit
def _kept(
    starts: tl.tensor, rejected: tl.tensor, request: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    length = tl.load(starts + request + 1, inside, 0) - tl.load(starts + request, inside, 0)
    dropped = tl.maximum(tl.load(rejected + request, inside, 0), 0)
    return tl.maximum(length - dropped, 0).to(tl.int32)


@triton.jit(
    do_not_specialize=["requests", "capacity"],
    do_not_specialize_on_alignment=["starts", "rejected"],
)
def list_accepted(
    starts: tl.tensor,
    rejected: tl.tensor,
    cu_kept: tl.tensor,
    indices: tl.tensor,
    requests: tl.tensor,
    capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `cu_kept` and `indices`, with a program per request and one more for the padding.

    Each sums what the requests before it keep: a few cached loads, in place of a second launch.
    """
    request, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before = tl.zeros([BLOCK], tl.int32)
    for start in range(0, request, BLOCK):
        before += _kept(starts, rejected, start + lanes, start + lanes < request)
    first = tl.sum(before)
    tl.store(cu_kept + request, first)

    real = request < requests
    stop = tl.where(
        real, tl.minimum(first + _kept(starts, rejected, request, real), capacity), capacity
    )
    shift = tl.load(starts + request) - first
    for start in range(first, stop, BLOCK):
        place = start + lanes
        tl.store(indices + place, tl.where(real, place + shift, -1), place < stop)
