"""Triton kernels that score rows of stored logits in one launch, reading each row once.

A row is cut into splits. Each leaves its softmax sums and group maxima in scratch memory, and
the one that ends last merges them, picks the k best groups and reads those again for the top k.
"""

import triton
import triton.language as tl

from sglang_ext.srt.layers.logprobs import types
from sglang_ext.srt.layers.logprobs.select_kernels import top_of_row
from sglang_ext.srt.layers.softmax_kernels import MASKED, decay, merge_splits, ordered

SPLIT = tl.constexpr(4096)
GROUP = tl.constexpr(64)
_COLDEST, _HOTTEST = tl.constexpr(types.MIN_TEMPERATURE), tl.constexpr(types.MAX_TEMPERATURE)


@triton.jit
def _logits_at(row: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, (ids >= 0) & (ids < VOCAB), -float("inf")).to(tl.float32)


@triton.jit
def _reduce_split(
    row: tl.tensor,
    target_logit: tl.tensor,
    factor: tl.tensor,
    k: tl.tensor,
    scratch: tl.tensor,
    arrivals: tl.tensor,
    VOCAB: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Reduce this program's split, and say whether it was the last of its row to do so."""
    split = tl.program_id(0) % tl.cdiv(VOCAB, SPLIT)
    group = split * (SPLIT // GROUP) + tl.arange(0, SPLIT // GROUP)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits = tl.load(row + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    ahead = tl.sum((logits > target_logit).to(tl.int32))
    logits = tl.where(logits < MASKED, MASKED, logits)
    group_peaks = tl.max(logits, 1)
    if k > 0:
        tl.store(scratch + 5 * SPLITS + group, ordered(group_peaks))
    peak = tl.max(group_peaks)
    weights = decay(logits - peak, factor)
    argmax = tl.min(tl.where(logits == peak, ids, VOCAB - 1))

    cell = scratch + split
    tl.store(cell, peak)
    tl.store(cell + SPLITS, tl.sum(weights))
    tl.store(cell + 2 * SPLITS, argmax.to(tl.float32, bitcast=True))
    tl.store(cell + 3 * SPLITS, tl.sum(weights * (logits - peak)))
    tl.store(cell + 4 * SPLITS, ahead.to(tl.float32, bitcast=True))
    tl.debug_barrier()
    return tl.atomic_add(arrivals, 1) == tl.cdiv(VOCAB, SPLIT) - 1


@triton.jit
def _score_row(
    row: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    k: tl.tensor,
    candidate_ids: tl.tensor,
    candidates: tl.tensor,
    scratch: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tuple,
    extras: tl.tensor,
    VOCAB: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Reduce one split of a row. The program that ends last also writes the row's results.

    `out` points at this row's part of each field of `Logprobs`. Bit 0 of `extras` asks for the
    entropy and bit 1 for the rank. `arrivals` is a counter that starts at 0.
    """
    target_logit = _logits_at(row, target, VOCAB)
    if _reduce_split(row, target_logit, factor, k, scratch, arrivals, VOCAB, SPLITS):
        peak, log_sum, argmax, entropy, ahead = merge_splits(
            scratch, tl.cdiv(VOCAB, SPLIT), factor, SPLITS
        )
        tl.store(out[0], (target_logit - peak) * factor - log_sum)
        tl.store(out[1], argmax)
        if k > 0:
            groups = tl.cdiv(VOCAB, SPLIT) * (SPLIT // GROUP)
            top = out[2], out[3], peak, factor, log_sum
            top_of_row(row, VOCAB, scratch + 5 * SPLITS, groups, k, top, GROUP, 0)
        for start in range(0, candidates, 1024):
            entry = start + tl.arange(0, 1024)
            logits = _logits_at(row, tl.load(candidate_ids + entry, entry < candidates, 0), VOCAB)
            tl.store(out[4] + entry, (logits - peak) * factor - log_sum, entry < candidates)
        tl.store(out[5], entropy, extras & 1 != 0)
        tl.store(out[6], ahead + 1, extras & 2 != 0)


@triton.jit(
    do_not_specialize=["per_row", "k", "candidates", "candidate_stride", "extras"],
    do_not_specialize_on_alignment=[
        "targets", "temperatures", "candidate_ids", "logprobs", "argmax", "top_logprobs",
        "top_ids", "candidate_logprobs", "entropy", "ranks",
    ],
)  # fmt: skip
def scan_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    temperatures: tl.tensor,
    candidate_ids: tl.tensor,
    logprobs: tl.tensor,
    argmax: tl.tensor,
    top_logprobs: tl.tensor,
    top_ids: tl.tensor,
    candidate_logprobs: tl.tensor,
    entropy: tl.tensor,
    ranks: tl.tensor,
    scratch: tl.tensor,
    arrivals: tl.tensor,
    factor: tl.tensor,
    per_row: tl.tensor,
    k: tl.tensor,
    candidates: tl.tensor,
    candidate_stride: tl.tensor,
    extras: tl.tensor,
    logits_stride: tl.tensor,
    scratch_stride: tl.tensor,
    VOCAB: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Score every row of `logits` into the tensors of a `Logprobs`."""
    row = (tl.program_id(0) // tl.cdiv(VOCAB, SPLIT)).to(tl.int64)
    factor /= tl.clamp(tl.load(temperatures + row, per_row != 0, 1.0), _COLDEST, _HOTTEST)
    out = (
        logprobs + row, argmax + row, top_logprobs + row * k, top_ids + row * k,
        candidate_logprobs + row * candidates, entropy + row, ranks + row,
    )  # fmt: skip
    _score_row(
        logits + row * logits_stride, tl.load(targets + row), factor, k,
        candidate_ids + row * candidate_stride, candidates, scratch + row * scratch_stride,
        arrivals + row, out, extras, VOCAB, SPLITS,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["width", "k", "candidates"],
    do_not_specialize_on_alignment=["tokens", "rows", "lengths", "temperatures", "candidate_ids"],
)
def scan_records(
    logits: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor | None,
    lengths: tl.tensor | None,
    temperatures: tl.tensor,
    candidate_ids: tl.tensor,
    records: tl.tensor,
    scratch: tl.tensor,
    arrivals: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    candidates: tl.tensor,
    logits_stride: tl.tensor,
    scratch_stride: tl.tensor,
    VOCAB: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Score a decoding step into `records`, laid out as `record_layout.py` says.

    A request has `width` slots, of which it accepted the first `lengths`, and `rows` maps a slot
    to its row of `logits` and `tokens`. Without the two, slot and row are the same.
    """
    slot = (tl.program_id(0) // tl.cdiv(VOCAB, SPLIT)).to(tl.int64)
    request, row = slot // width, slot
    if rows is not None:
        is_accepted = slot % width < tl.load(lengths + request)
        row = tl.load(rows + slot, is_accepted, -1).to(tl.int64)
    if row >= 0:
        token = tl.load(tokens + row)
        integers = records + slot * (5 + 2 * k + candidates)
        floats = integers.to(tl.pointer_type(tl.float32))
        tl.store(integers, token, tl.program_id(0) % tl.cdiv(VOCAB, SPLIT) == 0)
        out = (
            floats + 1, integers + 2, floats + 5, integers + 5 + k, floats + 5 + 2 * k,
            floats + 3, integers + 4,
        )  # fmt: skip
        _score_row(
            logits + row * logits_stride, token, 1 / tl.load(temperatures + request), k,
            candidate_ids + request * candidates, candidates, scratch + slot * scratch_stride,
            arrivals + slot, out, 3, VOCAB, SPLITS,
        )  # fmt: skip
