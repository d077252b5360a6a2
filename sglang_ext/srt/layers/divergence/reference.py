"""The divergence kernels' twins in plain PyTorch, for any device."""

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.types import FLOOR, Fill, Side

ROWS = 1024
# The peak of a part that has no ids, which gives that part no weight.
NO_PEAK = -3e38


def sweep(student: Side, teacher: Side) -> Tensor:
    """Return the sums [P, 4, 2, N] of each block of the vocabulary."""
    step, parts = reference.block_rows(4 * ROWS), []
    factors = torch.stack([student.factor, teacher.factor])[..., None]
    for start in range(0, len(student.head.weight), step):
        logits = torch.stack(_logits(slice(start, start + step), student, teacher))
        peak, argmax = logits.max(2)
        peak.clamp_(min=NO_PEAK)
        gaps = logits.sub_(peak[..., None]).mul_(factors).clamp_(min=FLOOR)
        apart, weights = gaps[0] - gaps[1], gaps.exp_()
        total, cross = weights.sum(2), weights.mul_(apart).sum(2)
        cross[1].neg_()
        parts.append(torch.stack([peak, total, cross, (argmax + start).int().view(torch.float32)]))
    return torch.stack(parts)


def filler(student: Side, teacher: Side, terms: Tensor) -> Fill:
    """Return the twin of `kernels.divergence_gradients`."""
    alpha, beta, gamma = terms[6:, :, None]

    def fill(columns: slice, out: Tensor) -> None:
        logits, teacher_logits = _logits(columns, student, teacher)
        log_q = reference.logprobs_from(logits, *terms[:3])
        log_p = reference.logprobs_from(teacher_logits, *terms[3:6])
        q = log_q.exp()
        gradients = (log_q.sub_(log_p).mul_(q) * beta).addcmul_(q, alpha)
        gradients.addcmul_(log_p.exp_(), gamma, value=-1)
        out[:, : logits.shape[1]] = reference.through_softcap(gradients, logits, student.head)

    return fill


def _logits(columns: slice, *sides: Side) -> list[Tensor]:
    return [reference.head_logits(side.hidden, side.head.columns(columns)) for side in sides]
