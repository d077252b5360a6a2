"""Logprobs a chunk of rows at a time, from a head or from stored logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels
from sglang_ext.srt.layers.logprobs import reference, types
from sglang_ext.srt.layers.logprobs.shards import ShardedLogits
from sglang_ext.srt.layers.logprobs.types import Call, Head, LogitRows, Logprobs, Side, Summary

# Float32 rows run as two half-precision terms, each of which must fill whole blocks of the matmuls.
_SPLIT_WIDTH = 128


def score_head(
    call: Call,
    targets: Tensor,
    candidate_ids: Tensor | None,
    out: Logprobs,
    norms: Tensor | None = None,
) -> None:
    """Fill `out`, and any `norms` [2, N] with each row's peak and log-sum."""
    ((hidden, head, inverse),), (first, size) = call.sides, call.own_ids()
    rows, stored_size = len(hidden), len(head.weight)
    if size < stored_size:
        # A rank that holds only padding scores one row of it, which the merge discards.
        head = head.columns(slice(max(1, size)))
    candidates = 0 if candidate_ids is None else candidate_ids.shape[1]
    # Chunks follow the padded size, which all ranks share, so their collectives line up.
    step, logit_rows = _backend(hidden, head, stored_size, out.top_ids.shape[1], candidates)
    for start in range(0, rows, step):
        span = slice(start, start + step)
        lazy = logit_rows(hidden[span], inverse[span])
        if call.shard is not None:
            lazy = ShardedLogits(lazy, call.shard, first, size)
        ids = None if candidate_ids is None else candidate_ids[span]
        found = score_rows(lazy, targets[span].long(), ids, out if rows <= step else out.rows(span))
        if norms is not None:
            norms[0, span], norms[1, span] = found.peak, found.log_sum
        del lazy, found  # it may hold the chunk's logits


def score_rows(
    logits: LogitRows, targets: Tensor, candidate_ids: Tensor | None, out: Logprobs
) -> Summary:
    """Fill `out`, whose shapes say what is wanted."""
    wanted = types.Wanted(out.top_ids.shape[1], out.entropy is not None, out.ranks is not None)
    target_logits = logits.at(targets[:, None])
    summary = logits.summarize(target_logits, wanted)
    peak, factor, log_sum = summary.peak[:, None], logits.factor[:, None], summary.log_sum[:, None]

    def normalize(values: Tensor, into: Tensor) -> None:
        torch.sub(values, peak, out=into).mul_(factor).sub_(log_sum)

    normalize(target_logits, out.logprobs[:, None])
    out.argmax.copy_(summary.argmax)
    if wanted.top_k:
        normalize(summary.top_logits, out.top_logprobs)
        out.top_ids.copy_(summary.top_ids)
    if candidate_ids is not None and out.candidate_logprobs is not None:
        normalize(logits.at(candidate_ids), out.candidate_logprobs)
    if summary.entropy is not None and out.entropy is not None:
        out.entropy.copy_(summary.entropy)
    if summary.ahead is not None and out.ranks is not None:
        torch.add(summary.ahead, 1, out=out.ranks)
    return summary


def score_logits(
    logits: Tensor,
    rows: Tensor,
    targets: Tensor,
    temperatures: Tensor | None,
    candidate_ids: Tensor | None,
    out: Logprobs,
    exact: bool = False,
) -> None:
    """Fill `out` from some `rows` of stored `logits`. `reference.blocks` explains the options."""
    if len(rows) and temperatures is not None and not exact and scans(logits, out.top_ids.shape[1]):
        from sglang_ext.srt.layers.logprobs.scan.launchers import scan_into

        scan_into(out, logits[rows], targets, temperatures, 1.0, candidate_ids)
        return
    for span, block in reference.blocks(logits, rows, temperatures, exact):
        ids = None if candidate_ids is None else candidate_ids[span]
        score_rows(block, targets[span], ids, out.rows(span))


def scans(logits: Tensor, top_k: int = 0) -> bool:
    """Whether the Triton kernels serve this device and this k."""
    return has_kernels(logits.device) and top_k <= types.MAX_KERNEL_K


def runs_kernels(hidden: Tensor, weight: Tensor, top_k: int = 0) -> bool:
    """Whether the fused head serves these tensors, which takes tensor cores and half precision."""
    splits = hidden.dtype == torch.float32 and weight.shape[1] % _SPLIT_WIDTH == 0
    is_half = weight.dtype in (torch.bfloat16, torch.float16)
    return is_half and (hidden.dtype == weight.dtype or splits) and scans(hidden, top_k)


def all_run_kernels(sides: list[Side]) -> bool:
    return all(runs_kernels(side.hidden, side.head.weight) for side in sides)


def _backend(
    hidden: Tensor, head: Head, stored_size: int, top_k: int, candidates: int
) -> tuple[int, Callable[[Tensor, Tensor], LogitRows]]:
    """Return the rows per chunk, and a function from rows and inverse temperatures to logits."""
    if runs_kernels(hidden, head.weight, top_k):
        from sglang_ext.srt.layers.logprobs.head import launchers

        storing = launchers.storing_rows(stored_size, head.weight.shape[1], top_k, candidates)
        step = storing or launchers.chunk_rows(stored_size, top_k)
        return step, launchers.prepare(head, storing > 0)
    return reference.block_rows(stored_size), lambda chunk, factor: reference.StoredLogits(
        reference.head_logits(chunk, head), factor
    )
