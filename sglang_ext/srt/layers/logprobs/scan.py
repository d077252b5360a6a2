"""Logprobs from stored logits on the GPU: the launchers of `scan_kernels`."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor
from triton.runtime import driver

from sglang_ext.srt.layers.launch import Bound
from sglang_ext.srt.layers.logprobs import scan_kernels as kernels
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
    if candidate_ids is not None and candidate_ids.stride(1) != 1:
        candidate_ids = candidate_ids.contiguous()
    candidates = (
        (0, 0) if candidate_ids is None else (candidate_ids.shape[1], candidate_ids.stride(0))
    )
    splits, padded_splits, words = _layout(vocab, k)
    kernels.scan_rows[(rows * splits,)](
        logits, targets, temperatures, targets if candidate_ids is None else candidate_ids,
        out.logprobs, out.argmax, out.top_logprobs, out.top_ids,
        out.logprobs if out.candidate_logprobs is None else out.candidate_logprobs,
        out.logprobs if out.entropy is None else out.entropy,
        out.argmax if out.ranks is None else out.ranks,
        *_scratch(logits, rows, words), factor, int(isinstance(temperature, Tensor)),
        k, *candidates, (out.entropy is not None) + 2 * (out.ranks is not None),
        logits.stride(0), words, vocab, padded_splits,
    )  # fmt: skip


def bind_scan(
    records: Tensor,
    temperatures: Tensor,
    candidate_ids: Tensor,
    k: int,
    logits: Tensor,
    form: Hashable,
    greedy: bool = False,
) -> Callable[..., None]:
    """A function of logits, tokens, work and rows that fills `records` [requests, width, words].

    All that can be is settled here, once. It serves every step of the same `form` as this one.
    """
    (requests, width, _), vocab = records.shape, logits.shape[1]
    splits, padded_splits, words = _layout(vocab, k)
    run = Bound(
        kernels.scan_records, (logits.device, form), requests * width * splits,
        temperatures, candidate_ids, records, *_scratch(logits, requests * width, words), width, k,
        candidate_ids.shape[1], logits.stride(0), words, vocab, padded_splits, greedy,
    )  # fmt: skip
    # Without a tape, the records are copied onto themselves, so one compiled kernel does both.
    return lambda logits, tokens, work, rows, tape=None, offset=0: run(
        logits, tokens, work, rows, *((records, 0) if tape is None else (tape, offset))
    )


@cache
def _layout(vocab: int, k: int) -> tuple[int, int, int]:
    """A row's splits, their number as a power of two, and its words of scratch memory."""
    split, group = kernels.SPLIT.value, kernels.GROUP.value
    splits = -(-vocab // split)
    padded = max(16, 1 << (splits - 1).bit_length())
    words = 5 * padded + splits * split // group + k * (group + 1) + 2 * (k + SORT_SLACK.value)
    return splits, padded, -(-words // 32) * 32


# The kernels leave their counters at zero, so a stream keeps one set and saves a launch per call.
# A set that is outgrown stays alive, for the CUDA graphs that may point at it.
_arrivals: dict[tuple[int, int], list[Tensor]] = {}


def _scratch(logits: Tensor, rows: int, words: int) -> tuple[Tensor, Tensor]:
    device = logits.device
    stream = driver.active.get_current_stream(device.index) if logits.is_cuda else 0
    counters = _arrivals.setdefault((logits.get_device(), stream), [])
    if not counters or len(counters[-1]) < rows:
        counters.append(torch.zeros(max(4096, 2 * rows), dtype=torch.int32, device=device))
    return torch.empty(rows * words, dtype=torch.float32, device=device), counters[-1]
