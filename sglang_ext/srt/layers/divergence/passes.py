"""The divergence's forward and backward pass, from sums over parts of the vocabulary.

With gaps a = (logit - peak) * factor for one head and b for the other, a part leaves four numbers
for each head: its peak, sum(exp(a)), sum(exp(a) * (a - b)), and its argmax as int32 bits. Then
KL = cross / total - log(total) + log(the other's total).
"""

from types import ModuleType

import torch
from torch import Tensor

from sglang_ext.srt.layers.divergence import reference
from sglang_ext.srt.layers.logprobs.backward import autograd
from sglang_ext.srt.layers.logprobs.backward.autograd import Outputs
from sglang_ext.srt.layers.logprobs.chunks import all_run_kernels
from sglang_ext.srt.layers.logprobs.types import FLOOR, Call, Fill


def recorded_divergences(call: Call) -> tuple[Tensor, Tensor]:
    """Return each side's KL from the other [2, N], and its argmax [2, N]."""
    return autograd.apply("divergence", call)


def _backend(call: Call) -> ModuleType:
    if not all_run_kernels(call.sides):
        return reference
    from sglang_ext.srt.layers.divergence import launchers

    return launchers


def _empty(call: Call) -> Outputs:
    factor = call.sides[0].factor
    return _finish(factor.new_empty(4, 2, factor.shape[0]))


def _forward(call: Call) -> Outputs:
    (first, size), backend = call.own_ids(), _backend(call)
    student, teacher = (side.columns(slice(size)) for side in call.sides)
    factors = torch.stack([student.factor, teacher.factor])
    merged = factors.new_zeros(4, *factors.shape)
    merged[0] = reference.NO_PEAK
    for start in range(0, len(student.hidden) if size else 0, backend.ROWS):
        span = slice(start, start + backend.ROWS)
        parts = backend.sweep(student.rows(span), teacher.rows(span))
        merged[..., span] = _merge(parts, factors[:, span])
    if call.shard is not None:
        merged[3].view(torch.int32).add_(first)
        merged = _merge(call.shard.all_gather(merged), factors)
    return _finish(merged)


def _filler(call: Call, outputs: Outputs, of_divergences: Tensor) -> Fill:
    (student, teacher), ((reverse_kl, _), _, norms) = call.sides, outputs
    (peak, log_sum), (teacher_peak, teacher_log_sum) = norms
    beta, gamma = of_divergences * student.factor
    softmaxes = peak, student.factor, log_sum, teacher_peak, teacher.factor, teacher_log_sum
    terms = torch.stack([*softmaxes, gamma - beta * reverse_kl, beta, gamma])
    return _backend(call).filler(student, teacher, terms)


def _merge(parts: Tensor, factors: Tensor) -> Tensor:
    """Return the sums [4, 2, N] of `parts` [P, 4, 2, N], which lie in the order of their ids."""
    peaks, totals, crosses, ids = parts.unbind(1)
    peak, owner = peaks.max(0)
    drops = ((peaks - peak) * factors).clamp_(min=FLOOR)
    shrinks = drops.exp()
    totals = totals * shrinks
    cross = (crosses * shrinks + totals * (drops - drops.flip(1))).sum(0)
    argmax = ids.view(torch.int32).gather(0, owner[None])[0]
    return torch.stack([peak, totals.sum(0), cross, argmax.view(torch.float32)])


def _finish(merged: Tensor) -> Outputs:
    """Return each head's KL [2, N], its argmax [2, N], and its peak and log-sum [2, 2, N]."""
    peak, total, cross, argmax = merged
    log_sum = total.log()
    divergence = (cross / total - (log_sum - log_sum.flip(0))).clamp(min=0)
    return divergence, argmax.view(torch.int32).long(), torch.stack([peak, log_sum], 1)


autograd.PASSES["divergence"] = autograd.Passes(_empty, _forward, _filler)
