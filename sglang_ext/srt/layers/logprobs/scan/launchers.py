"""Logprobs from stored logits on the GPU: the launchers of `kernels.py`."""

from functools import cache

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import ceil_div, power_of_two
from sglang_ext.srt.layers.logprobs.scan import kernels
from sglang_ext.srt.layers.logprobs.select_kernels import SORT_SLACK
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE, MIN_TEMPERATURE, Logprobs


def scan_into(
    out: Logprobs,
    logits: Tensor,
    targets: Tensor,
    temperature: float | Tensor,
    scale: float,
    candidate_ids: Tensor | None,
) -> None:
    """Fill `out` from `logits` [N, V]. `candidate_ids` is int64 [N, m]."""
    (rows, vocab), k = logits.shape, out.top_ids.shape[1]
    targets = targets.long().contiguous()
    # Tensors of the right type stand in for absent ones, which keeps this one compiled kernel.
    if isinstance(temperature, Tensor):
        temperatures, factor = temperature.float().contiguous(), float(scale)
    else:
        temperatures = out.logprobs
        factor = scale / min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    logits = _dense_rows(logits)
    ids = targets if candidate_ids is None else _dense_rows(candidate_ids)
    candidates = (0, 0) if candidate_ids is None else (ids.shape[1], ids.stride(0))
    splits, padded_splits, words = _layout(vocab, k)
    kernels.scan_rows[(rows * splits,)](
        logits, targets, temperatures, ids, out.logprobs, out.argmax, out.top_logprobs, out.top_ids,
        out.logprobs if out.candidate_logprobs is None else out.candidate_logprobs,
        out.logprobs if out.entropy is None else out.entropy,
        out.argmax if out.ranks is None else out.ranks,
        *_scratch(logits, rows, words), factor, int(isinstance(temperature, Tensor)),
        k, *candidates, (out.entropy is not None) + 2 * (out.ranks is not None),
        logits.stride(0), words, vocab, padded_splits,
    )  # fmt: skip


def scan_step(
    records: Tensor,
    logits: Tensor,
    tokens: Tensor,
    temperatures: Tensor,
    k: int,
    candidate_ids: Tensor,
    rows: Tensor | None,
    lengths: Tensor | None,
) -> None:
    """Fill `records` [requests, width, words]. See `records.step_records`."""
    (requests, width, _), vocab, logits = records.shape, logits.shape[1], _dense_rows(logits)
    splits, padded_splits, words = _layout(vocab, k)
    accepted = (None if part is None else part.int().contiguous() for part in (rows, lengths))
    kernels.scan_records[(requests * width * splits,)](
        logits, tokens.contiguous(), *accepted, temperatures, candidate_ids, records,
        *_scratch(logits, requests * width, words), width, k, candidate_ids.shape[1],
        logits.stride(0), words, vocab, padded_splits,
    )  # fmt: skip


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


@cache
def _layout(vocab: int, k: int) -> tuple[int, int, int]:
    """Return a row's count of splits, that count as a power of two, and its words of scratch."""
    split, group = kernels.SPLIT.value, kernels.GROUP.value
    splits = ceil_div(vocab, split)
    padded = power_of_two(splits, 16)
    words = 5 * padded + splits * split // group + k * (group + 1) + 2 * (k + SORT_SLACK.value)
    return splits, padded, ceil_div(words, 32) * 32


def _scratch(logits: Tensor, rows: int, words: int) -> tuple[Tensor, Tensor]:
    """Return scratch memory for each row's splits, and a counter of finished splits."""
    arrivals = logits.new_zeros(rows, dtype=torch.int32)
    return logits.new_empty(rows * words, dtype=torch.float32), arrivals
