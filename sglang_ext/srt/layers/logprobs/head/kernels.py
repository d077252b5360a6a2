"""Triton kernels of the fused head. `launchers.py` says how they fit together.

All three matmuls add up H in the same order on the same tensor cores, so they agree on a logit.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.logprobs.head.tile_kernels import (
    activate,
    first_zero,
    place_in_band,
    store_in_parts,
    tile_dots,
)
from sglang_ext.srt.layers.logprobs.select_kernels import (
    SORT_SLACK,
    select_largest,
    sort_largest,
    top_of_row,
)
from sglang_ext.srt.layers.softmax_kernels import (
    MASKED,
    decay,
    merge_splits,
    ordered,
    rebase,
    unmasked,
)

# Counters of neighbouring groups get a cache line each: real text makes the first few very hot.
COUNTER_STRIDE = tl.constexpr(32)


@triton.jit
def _gathered_dots(
    left: tl.tensor,
    left_ok: tl.tensor,
    right: tl.tensor,
    right_ok: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return the dot products of the rows at `left` [M] with the rows at `right` [N]."""
    inner = tl.arange(0, BLOCK_K)[None, :]
    dots = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    for start in range(0, TERMS * WIDTH, BLOCK_K):
        inside = start + inner < TERMS * WIDTH
        wrapped = start if TERMS == 1 else start % WIDTH
        a = tl.load(left[:, None] + start + inner, left_ok[:, None] & inside, 0.0)
        b = tl.load(right[:, None] + wrapped + inner, right_ok[:, None] & inside, 0.0)
        dots = tl.dot(a, b.T, dots)
    return dots


@triton.jit(
    do_not_specialize=["rows", "vocab", "per_row", "row_stride", "column_stride"],
    do_not_specialize_on_alignment=["ids"],
)
def logits_at(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    ids: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    per_row: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fill `out` [N, m] with the logits of `ids` [N, m], as the diagonals of small matmuls."""
    lanes = tl.arange(0, BLOCK)
    pair = tl.program_id(0).to(tl.int64) * BLOCK + lanes
    row = pair // per_row
    inside = row < rows
    token = tl.load(ids + row * row_stride + pair % per_row * column_stride, inside, -1)
    known = (token >= 0) & (token < vocab)
    dots = _gathered_dots(
        hidden + row * (TERMS * WIDTH), inside, weight + token * WIDTH, known, WIDTH, TERMS, BLOCK_K
    )
    diagonal = tl.sum(tl.where(lanes[:, None] == lanes[None, :], dots, 0.0), 1)
    logits = activate(diagonal, token, vocab, bias, scale, softcap)
    tl.store(out + pair, unmasked(tl.where(known, logits, MASKED)), inside)


@triton.jit(do_not_specialize=["rows", "vocab", "splits", "maxima_stride"])
def sweep_vocabulary(
    hidden: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    factors: tl.tensor,
    target_logits: tl.tensor,
    partials: tl.tensor,
    maxima: tl.tensor | None,
    stored: tl.tensor | None,
    rows: tl.tensor,
    vocab: tl.tensor,
    splits: tl.tensor,
    maxima_stride: tl.tensor,
    EXTRAS: tl.constexpr,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    BAND: tl.constexpr,
    TMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply by the head, and reduce each tile in registers instead of storing it.

    A program sweeps a block of rows over one split of the vocabulary, and leaves `partials`
    [N, 5, SPLITS] (see `merge_splits`) and the `maxima` of each GROUP columns. EXTRAS adds the sums
    for entropy and rank. `stored` [N, whole tiles] gets the logits as well.
    """
    first_row, split = place_in_band(tl.program_id(0), rows, splits, BAND, BLOCK_M)
    tiles = tl.cdiv(vocab, BLOCK_N)

    row = first_row + tl.arange(0, BLOCK_M)
    inside = row < rows
    columns = tl.arange(0, BLOCK_N)
    factor = tl.load(factors + row, inside, 1.0)
    peak = tl.full([BLOCK_M], MASKED, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    moment = tl.zeros([BLOCK_M], tl.float32)
    argmax = tl.zeros([BLOCK_M], tl.int32)
    ahead = tl.zeros([BLOCK_M], tl.int32)
    if EXTRAS:
        bar = tl.maximum(tl.load(target_logits + row, inside, 0.0), MASKED)

    # The ragged last tile has a copy of the loop to itself: a mask in the main one would cost as
    # much as the softmax, and a branch around it makes the compiler serialise the matmul.
    start, stop = split * tiles // splits, (split + 1) * tiles // splits
    whole = tl.minimum(stop, vocab // BLOCK_N)
    for ragged in tl.static_range(2):
        for tile in tl.range(whole if ragged else start, stop if ragged else whole, flatten=True):
            first = tile * BLOCK_N
            logits = tile_dots(
                hidden, weight, rows, vocab, first_row, first,
                WIDTH, TERMS, TMA, BLOCK_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip
            logits = activate(logits, first + columns, vocab, bias, scale, softcap)
            if ragged:
                logits = tl.where((columns < vocab - first)[None, :], logits, MASKED)
            if stored is not None:
                store_in_parts(stored + (row * tiles + tile) * BLOCK_N, logits, inside)

            if maxima is not None:
                group_peaks = tl.max(logits.reshape(BLOCK_M, BLOCK_N // GROUP, GROUP), 2)
                new_peak = tl.maximum(peak, tl.max(group_peaks, 1))
            else:
                new_peak = tl.maximum(peak, tl.max(logits, 1))
            gaps = logits - new_peak[:, None]
            weights = decay(gaps, factor[:, None])
            total, rebased = rebase(total, moment, peak - new_peak, factor)
            if EXTRAS:
                moment = rebased + tl.sum(weights * gaps, 1)
            total += tl.sum(weights, 1)
            argmax = tl.where(new_peak > peak, first + first_zero(gaps), argmax)
            peak = new_peak
            if EXTRAS:
                ahead += tl.sum(tl.where(logits > bar[:, None], 1.0, 0.0), 1).to(tl.int32)
            if maxima is not None:
                group = tile * (BLOCK_N // GROUP) + tl.arange(0, BLOCK_N // GROUP)
                peaks = maxima + row[:, None] * maxima_stride + group[None, :]
                tl.store(peaks, ordered(group_peaks), inside[:, None])

    cell = partials + row * (5 * SPLITS) + split
    tl.store(cell, peak, inside)
    tl.store(cell + SPLITS, total, inside)
    tl.store(cell + 2 * SPLITS, argmax.to(tl.float32, bitcast=True), inside)
    tl.store(cell + 3 * SPLITS, moment, inside)
    tl.store(cell + 4 * SPLITS, ahead.to(tl.float32, bitcast=True), inside)


@triton.jit(do_not_specialize=["rows", "splits", "groups", "picks"])
def finish_rows(
    partials: tl.tensor,
    factors: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    maxima: tl.tensor | None,
    picked: tl.tensor | None,
    counters: tl.tensor | None,
    buckets: tl.tensor | None,
    rows: tl.tensor,
    splits: tl.tensor,
    groups: tl.tensor,
    maxima_stride: tl.tensor,
    picks: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge a row's splits, pick its best groups, and enlist the row in their `buckets` [G, N].

    `floats` [3, N] gets peak, log-sum and entropy; `integers` [2, N] gets the argmax and the count
    ahead of the target.
    """
    row = tl.program_id(0)
    peak, log_sum, argmax, entropy, ahead = merge_splits(
        partials + row * (5 * SPLITS), splits, tl.load(factors + row), SPLITS
    )
    tl.store(floats + row, peak)
    tl.store(floats + rows + row, log_sum)
    tl.store(floats + 2 * rows + row, entropy)
    tl.store(integers + row, argmax)
    tl.store(integers + rows + row, ahead)

    if maxima is not None:
        own = maxima + row * maxima_stride
        padding = groups + tl.arange(0, 16)
        tl.store(own + padding, MASKED, padding < maxima_stride)
        tl.debug_barrier()
        select_largest(own, maxima_stride, None, 1, picks, picks, picked + row * picks, BLOCK)
        for start in range(0, picks, 128):
            pick = start + tl.arange(0, 128)
            pair = row * picks + pick
            group = tl.load(picked + pair, pick < picks, 0)
            slot = tl.atomic_add(counters + group * COUNTER_STRIDE, 1, pick < picks, "relaxed")
            tl.store(buckets + group * rows + slot, pair, pick < picks)


@triton.jit(do_not_specialize=["rows", "vocab", "picks", "helpers"])
def recompute_groups(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    counters: tl.tensor,
    buckets: tl.tensor,
    finalists: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    picks: tl.tensor,
    helpers: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Fill `finalists` [N, picks, GROUP] with each group's logits for the rows that picked it.

    `helpers` programs share a group, since real text sends every row to the same few.
    """
    group, helper = tl.program_id(0) // helpers, tl.program_id(0) % helpers
    count = tl.load(counters + group * COUNTER_STRIDE)
    columns = tl.arange(0, GROUP)
    token = group * GROUP + columns
    known = token < vocab
    for start in range(helper * BLOCK_M, count, helpers * BLOCK_M):
        slot = start + tl.arange(0, BLOCK_M)
        used = slot < count
        pair = tl.load(buckets + group * rows + slot, used, 0)
        left, right = hidden + pair // picks * (TERMS * WIDTH), weight + token.to(tl.int64) * WIDTH
        dots = _gathered_dots(left, used, right, known, WIDTH, TERMS, BLOCK_K)
        logits = activate(dots, token, vocab, bias, scale, softcap)
        logits = ordered(tl.where(known[None, :], logits, MASKED))
        tl.store(finalists + pair[:, None] * GROUP + columns[None, :], logits, used[:, None])


@triton.jit(do_not_specialize=["picks", "k"])
def sort_finalists(
    finalists: tl.tensor,
    picked: tl.tensor,
    survivors: tl.tensor,
    top_logits: tl.tensor,
    top_ids: tl.tensor,
    picks: tl.tensor,
    k: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write a row's top k, best first, from the logits of its `picked` groups."""
    row = tl.program_id(0)
    logits, groups = finalists + row * picks * GROUP, picked + row * picks
    scratch = survivors + row * 2 * (k + SORT_SLACK)
    out = top_logits + row * k, top_ids + row * k, 0.0, 1.0, 0.0
    sort_largest(logits, groups, picks, k, scratch, out, GROUP, BLOCK, TILE)


@triton.jit(do_not_specialize=["k"])
def top_of_stored(
    stored: tl.tensor,
    scratch: tl.tensor,
    top_logits: tl.tensor,
    top_ids: tl.tensor,
    k: tl.tensor,
    scratch_stride: tl.tensor,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
    MANY: tl.constexpr,
) -> None:
    """Write a row's top k from `stored` [N, PADDED] and the maxima that begin `scratch`."""
    row = tl.program_id(0)
    logits, maxima = stored + row * PADDED, scratch + row * scratch_stride
    out = top_logits + row * k, top_ids + row * k, 0.0, 1.0, 0.0
    top_of_row(logits, PADDED, maxima, PADDED // GROUP, k, out, GROUP, MANY)
