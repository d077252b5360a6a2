"""`fused_divergence`: both directions of KL between two heads, and its gradients.

With gaps a = (logit - peak) * factor for one head and b for the other, a part of the vocabulary
leaves four numbers for each head: its peak, sum(exp(a)), sum(exp(a) * (a - b)), and its argmax as
int32 bits. Then KL = cross / total - log(total) + log(the other's total).
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.divergence import reference
from sglang_ext.srt.layers.logprobs import checks
from sglang_ext.srt.layers.logprobs.backward import autograd
from sglang_ext.srt.layers.logprobs.backward.autograd import Outputs
from sglang_ext.srt.layers.logprobs.chunks import all_run_kernels
from sglang_ext.srt.layers.logprobs.types import FLOOR, Call, Fill, Side, VocabShard


class Divergence(NamedTuple):
    """Divergences of N rows. Values are float32 nats and ids int64; ties go to the lowest id."""

    forward_kl: Tensor  # KL(teacher || student)
    reverse_kl: Tensor  # KL(student || teacher)
    argmax: Tensor
    teacher_argmax: Tensor


def fused_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    bias: Tensor | None = None,
    logit_scale: float | None = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float | None = 1.0,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    shard: VocabShard | None = None,
) -> Divergence:
    """Compare a student, [N, H] under [V, H], with a teacher, [N, H2] under [V, H2].

    No logits are held. The options are those of `fused_logprobs`, and the temperature divides both
    heads' logits. The student gets gradients, and the teacher is a constant.
    """
    student = checks.checked_head(hidden, weight, bias, logit_scale, softcap)
    options = teacher_bias, teacher_logit_scale, teacher_softcap
    teacher = checks.checked_head(teacher_hidden, teacher_weight, *options, "teacher_")
    checks.check_rows(hidden, temperature)
    checks.check_device("teacher_hidden", teacher_hidden, hidden)
    if (rows := teacher_hidden.shape[:-1]) != hidden.shape[:-1]:
        raise ValueError(f"teacher_hidden has {[*rows]} rows, and hidden {[*hidden.shape[:-1]]}")
    if len(weight) != len(teacher_weight) and (vocab_size is None or shard is not None):
        raise ValueError(
            f"weight has {len(weight)} rows, and teacher_weight {len(teacher_weight)}: "
            + ("give the vocab_size that they share" if shard is None else "shards must be equal")
        )
    vocab_size = checks.checked_vocab_size(vocab_size, weight, shard)
    checks.checked_vocab_size(vocab_size, teacher_weight, shard, "teacher_weight")

    inverse = checks.inverse(checks.flat(temperature, rows), student[0])
    call = Call([Side.of(*student, inverse), Side.of(*teacher, inverse)], vocab_size, shard)
    kl, argmax = autograd.apply("divergence", call)
    # Copies, so that a caller may change them in place.
    return Divergence(*(x.reshape(rows).clone() for x in (kl[1], kl[0], *argmax)))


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
