"""The Triton kernel that picks, by each request's strategy, which of its draws to fix."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.remasking import settings

_STRATEGY, _STEPS, _THRESHOLD, _WORDS = map(
    tl.constexpr, (settings.STRATEGY, settings.STEPS, settings.THRESHOLD, settings.WORDS)
)
_SEQUENTIAL, _DYNAMIC, _ENTROPY_BOUNDED = map(
    tl.constexpr, (settings.SEQUENTIAL, settings.DYNAMIC, settings.ENTROPY_BOUNDED)
)


@triton.jit
def _costs(
    draws: tl.tensor, masked: tl.tensor, place: tl.tensor, block: tl.tensor, strategy: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return whether each place is masked, and its cost: the cheapest are fixed first."""
    is_masked = tl.load(masked + place, place < block, 0) != 0
    confidence = tl.load(draws + place * 4 + 2, is_masked, 0.0)
    entropy = tl.load(draws + place * 4 + 3, is_masked, 0.0)
    cost = tl.where(strategy == _ENTROPY_BOUNDED, entropy, -confidence)
    return is_masked, tl.where(strategy == _SEQUENTIAL, 0.0, cost)


@triton.jit(
    do_not_specialize=["block"],
    do_not_specialize_on_alignment=["draws", "tokens", "masked", "steps", "table", "records"],
)
def fix_blocks(
    draws: tl.tensor,
    tokens: tl.tensor,
    masked: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    records: tl.tensor,
    block: tl.tensor,
    PLACES: tl.constexpr,
) -> None:
    """Fill `records` [B, block, 2] and update `tokens` [B, block], one program to a request.

    A place's rank and running sum are taken over the places that go before it: quadratic in a
    short block, and without a sort. `PLACES` is a power of two that holds the block.
    """
    request, first = table + tl.program_id(0) * _WORDS, tl.program_id(0) * block
    draws, masked, place = draws + first * 4, masked + first, tl.arange(0, PLACES)
    strategy, threshold = tl.load(request + _STRATEGY), tl.load(request + _THRESHOLD)
    allowed, step = tl.load(request + _STEPS).to(tl.int32), tl.load(steps + tl.program_id(0))
    quota = block // allowed + (step < block % allowed).to(tl.int32)

    is_masked, cost = _costs(draws, masked, place, block, strategy)
    rank, spent = tl.zeros([PLACES], tl.int32), tl.zeros([PLACES], tl.float32)
    for start in range(0, block, 16):
        other = start + tl.arange(0, 16)[None, :]
        is_rival, rival = _costs(draws, masked, other, block, strategy)
        tied = (rival == cost[:, None]) & (other < place[:, None])
        before = is_rival & ((rival < cost[:, None]) | tied)
        rank += tl.sum(before.to(tl.int32), 1)
        spent += tl.sum(tl.where(before, rival, 0.0), 1)

    picked = tl.where(
        strategy == _ENTROPY_BOUNDED,
        (rank == 0) | (spent + cost < threshold),
        (rank < quota) | (-cost > tl.where(strategy == _DYNAMIC, threshold, float("inf"))),
    )
    fixed = is_masked & (picked | (step >= allowed - 1))
    token = tl.load(draws + place * 4, fixed, -1.0).to(tl.int32)
    logprob = tl.load(draws + place * 4 + 1, fixed, 0.0)
    tl.store(tokens + first + place, token.to(tl.int64), fixed)
    tl.store(records + (first + place) * 2, token, place < block)
    tl.store(records + (first + place) * 2 + 1, logprob.to(tl.int32, bitcast=True), place < block)
