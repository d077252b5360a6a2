"""The Triton kernel that draws a token at every masked position."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.remasking import noise, settings
from sglang_ext.srt.layers.remasking.cutoff_kernels import find_cutoff
from sglang_ext.srt.layers.remasking.sweep_kernels import LANES, Row, first_pass, kept, read
from sglang_ext.srt.layers.softmax_kernels import MASKED, decay

_STRIDE, _FIRST, _SECOND = map(tl.constexpr, (noise.STRIDE, noise.FIRST, noise.SECOND))
_FACTOR, _TOP_K, _TOP_P, _SEED, _WORDS = map(
    tl.constexpr, (settings.FACTOR, settings.TOP_K, settings.TOP_P, settings.SEED, settings.WORDS)
)


@triton.jit
def _hashed(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = key + (counter + 1).to(tl.int64) * _STRIDE
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND
    return bits ^ ((bits >> 31) & (2**33 - 1))


@triton.jit
def _race(weights: tl.tensor, key: tl.tensor, entrants: tl.tensor) -> tl.tensor:
    """Return the index of the winner, as in `noise.race`."""
    uniform = ((_hashed(key, entrants).to(tl.int32) & (2**23 - 1)).to(tl.float32) + 0.5) * 2**-23
    return tl.argmax(weights / -tl.log(uniform), 0)


@triton.jit
def _sample(
    row: Row,
    masses: tl.tensor,
    cutoff: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Race the lanes by their `masses`, then read the winner's tokens again and race those."""
    lane, tiles = _race(masses, key, tl.arange(0, LANES)), tl.arange(0, DEPTH)
    values = read(row.logits, tiles * LANES + lane, row.mask_id, VOCAB)
    weights = tl.where(values >= cutoff, decay(values - row.peak, row.factor), 0.0)
    return _race(weights, key, tiles + LANES) * LANES + lane


@triton.jit
def _store(
    out: tl.tensor,
    row: Row,
    token: tl.tensor,
    total: tl.tensor,
    masses: tl.tensor,
    moments: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Write one draw. `total` is the whole row's mass, and `masses` what the filters kept."""
    gap = read(row.logits, token, row.mask_id, VOCAB) - row.peak
    mass, live = tl.sum(masses), row.peak > MASKED
    entropy = tl.log(mass) - row.factor * (tl.sum(moments) / mass)
    tl.store(out, tl.where(live, token, (row.mask_id == 0).to(tl.int32)).to(tl.float32))
    tl.store(out + 1, tl.where(live, gap * row.factor - tl.log(total), -float("inf")))
    tl.store(out + 2, tl.where(live, tl.div_rn(decay(gap, row.factor), mass), 0.0))
    tl.store(out + 3, tl.where(live, entropy, tl.log(tl.full([], VOCAB, tl.float32))))


# Two programs share a multiprocessor, so one streams its row while the other searches.
@triton.heuristics({"num_warps": lambda _: 16, "maxnreg": lambda _: 64})
@triton.jit(
    do_not_specialize=["mask_id", "block", "stride"],
    do_not_specialize_on_alignment=["logits", "masked", "steps", "positions", "table", "draws"],
)
def draw_rows(
    logits: tl.tensor,
    masked: tl.tensor,
    steps: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    draws: tl.tensor,
    mask_id: tl.tensor,
    block: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Fill `draws` [B * block, 4] from `logits` [B * block, VOCAB], one program to a row.

    A row that is not masked is not read. The others are read once, unless a filter keeps more
    than a few hundred tokens. `DEPTH` is the tokens of a lane, as a power of two, and `ALIGNED`
    promises that every row starts at a multiple of 16 bytes.
    """
    index = tl.program_id(0)
    if tl.load(masked + index):
        start = logits + index.to(tl.int64) * stride
        if ALIGNED:
            start = tl.multiple_of(start, 16)
        request, out = table + index // block * _WORDS, draws + index * 4
        factor = tl.load(request + _FACTOR)
        top_k, top_p = tl.load(request + _TOP_K), tl.load(request + _TOP_P)
        seed = tl.load((request + _SEED).to(tl.pointer_type(tl.int64)))
        key = _hashed(_hashed(seed, seed * 0), tl.load(positions + index))
        key = _hashed(key, tl.load(steps + index // block))
        cutoff, cuts_k = tl.full([], MASKED, tl.float32), (top_k > 1) & (top_k < VOCAB)

        # Each branch has its own first pass, compiled without the parts that the branch ignores.
        if cuts_k | (top_p < 1):
            row, window, masses, moments, token = first_pass(start, mask_id, factor, VOCAB)
            total = tl.sum(masses)
            mass = total
            if cuts_k:
                everything = tl.full([], VOCAB, tl.float32)
                cutoff, window = find_cutoff(row, window, cutoff, everything, top_k, True, VOCAB)
                mass = tl.sum(kept(row, window, cutoff)[0])
            if top_p < 1:
                goal = tl.maximum(top_p * mass, 0.5)  # the peak weighs 1, and is always kept
                cutoff, window = find_cutoff(row, window, cutoff, mass, goal, False, VOCAB)
            masses, moments = kept(row, window, cutoff)
            token = _sample(row, masses, cutoff, key, VOCAB, DEPTH)
            _store(out, row, token, total, masses, moments, VOCAB)
        else:
            row, window, masses, moments, token = first_pass(start, mask_id, factor, VOCAB)
            if top_k != 1:
                token = _sample(row, masses, cutoff, key, VOCAB, DEPTH)
            _store(out, row, token, tl.sum(masses), masses, moments, VOCAB)
