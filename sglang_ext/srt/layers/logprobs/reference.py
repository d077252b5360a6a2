"""The logprob kernels' twins in plain PyTorch, over stored logits, for any device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs.types import FLOOR, Head, Summary, Wanted

_BLOCK_ELEMENTS = 1 << 23
# With no matmul to feed, a CPU is fastest on this share of a block, which stays in its cache.
_CACHE_SHARE = 8


def block_rows(vocab_size: int) -> int:
    """Return how many rows make a block of 32 MiB of float32 logits."""
    return max(1, _BLOCK_ELEMENTS // max(1, vocab_size))


def head_logits(hidden: Tensor, head: Head) -> Tensor:
    """Return the float32 logits of a block of rows. The weight is widened in slices."""
    hidden = hidden.float()
    vocab_size, width = head.weight.shape
    logits = hidden.new_empty(len(hidden), vocab_size)
    step = block_rows(width)
    for start in range(0, vocab_size, step):
        span = slice(start, start + step)
        torch.mm(hidden, head.weight[span].float().T, out=logits[:, span])  # `out` escapes autocast
    if head.bias is not None:
        logits += head.bias
    if head.scale != 1:
        logits *= head.scale
    if head.softcap is not None:
        logits.div_(head.softcap).tanh_().mul_(head.softcap)
    return logits


def through_softcap(gradients: Tensor, logits: Tensor, head: Head) -> Tensor:
    """Return the dots' gradients, given the gradients of `logits`. See `Side.of` for the scale."""
    if head.softcap is None:
        return gradients
    return gradients * (head.scale * (1 - (logits / head.softcap).square()))


def logprobs_from(logits: Tensor, peak: Tensor, factor: Tensor, log_sum: Tensor) -> Tensor:
    """Return finite logprobs, so that a probability of 0 times its logarithm is 0."""
    return (logits - peak[:, None]).mul_(factor[:, None]).sub_(log_sum[:, None]).clamp_(min=FLOOR)


def smooth_term(logprobs: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    """Return p * (alpha + beta * log p), the gradient that reaches a logit through the softmax."""
    probs = logprobs.exp()
    return (probs * logprobs).mul_(beta[:, None]).addcmul_(probs, alpha[:, None])


def dense_gradients(hidden: Tensor, head: Head, terms: Tensor, out: Tensor) -> None:
    peak, factor, log_sum, alpha, beta = terms
    logits = head_logits(hidden, head)
    gradients = smooth_term(logprobs_from(logits, peak, factor, log_sum), alpha, beta)
    out[:, : len(head.weight)] = through_softcap(gradients, logits, head)


def stable_top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `torch.topk` of each row, with ties to the lowest index and no host sync."""
    if k == 0:
        return values[:, :0], values[:, :0].long()
    if values.is_cpu and k < values.shape[1]:  # where looking for ties costs no sync
        best, ids = values.topk(k + 1)
        if (best[:, :-1] > best[:, 1:]).all():
            return best[:, :k], ids[:, :k]
    best, ids = values.topk(k)
    cutoff = best[:, -1:]
    columns = torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    at_cutoff = torch.where(values == cutoff, columns, len(columns) - 1)
    first_tied = at_cutoff.topk(k, largest=False).values
    place = columns[:k] - (best > cutoff).sum(1, keepdim=True)
    ids = torch.where(place >= 0, first_tied.gather(1, place.clamp(min=0)), ids).sort().values
    best, order = values.gather(1, ids).sort(descending=True, stable=True)
    return best, ids.gather(1, order)


@dataclass(frozen=True)
class StoredLogits:
    """A block of float32 logits [N, V]. `normalized` ones are logprobs, and pass bit for bit."""

    logits: Tensor
    factor: Tensor
    normalized: bool = False

    def at(self, ids: Tensor) -> Tensor:
        inside = (ids >= 0) & (ids < self.logits.shape[1])
        return self.logits.gather(1, ids * inside).masked_fill_(~inside, -math.inf)

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        logits = self.logits
        peak, argmax = logits.max(1)
        peak = peak.clamp(min=torch.finfo(peak.dtype).min)
        shifted = (logits - peak[:, None]).mul_(self.factor[:, None])
        weights = shifted.exp() if wanted.entropy else shifted.exp_()
        total = weights.sum(1)
        log_sum = total.log()
        entropy = ahead = None
        if wanted.entropy:
            entropy = log_sum - shifted.clamp_(min=FLOOR).mul_(weights).sum(1) / total
        if wanted.ranks:
            ahead = torch.gt(logits, target_logits, out=weights).sum(1).long()
        if self.normalized:
            peak = log_sum = torch.zeros_like(peak)
        top_logits, top_ids = stable_top_k(logits, wanted.top_k)
        return Summary(peak, log_sum, argmax, top_logits, top_ids, entropy, ahead)


def blocks(
    logits: Tensor, rows: Tensor, temperatures: Tensor | None, exact: bool = False
) -> Iterator[tuple[slice, StoredLogits]]:
    """Yield some `rows` of `logits` in blocks. Without `temperatures`, they are logprobs.

    `exact` normalises with `log_softmax`, whose bits SGLang's deterministic modes promise.
    """
    step = block_rows(logits.shape[1] * (_CACHE_SHARE if logits.is_cpu else 1))
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        block = logits[rows[span]].float()
        if temperatures is not None and not exact:
            yield span, StoredLogits(block, 1 / temperatures[span])
            continue
        if temperatures is not None:
            block = torch.nn.functional.log_softmax(block / temperatures[span, None], dim=-1)
        yield span, StoredLogits(block, block.new_ones(len(block)), normalized=True)


def accepted_rows(starts: Tensor, rejected: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    cu_kept = torch.zeros_like(starts)
    cu_kept[1:] = (starts.diff() - rejected.clamp(min=0)).clamp(min=0).cumsum(0)
    place = torch.arange(capacity, dtype=starts.dtype, device=starts.device)
    request = torch.searchsorted(cu_kept, place, right=True) - 1
    return cu_kept, torch.where(place < cu_kept[-1], starts[request] + place - cu_kept[request], -1)
