"""The divergence kernels' twins in plain PyTorch, for any device."""

import torch
from torch import Tensor

from sglang_ext.srt.layers.divergence.sums import NO_PEAK, Side
from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.backward import Fill
from sglang_ext.srt.layers.logprobs.types import FLOOR

ROWS = 1024


def sweep(student: Side, teacher: Side) -> Tensor:
    """The sums [P, 4, 2, N] of each block of the vocabulary."""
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
    """See `kernels.divergence_gradients`."""
    alpha, beta, gamma = terms[6:, :, None]

    def fill(columns: slice, out: Tensor) -> None:
        logits, taught = _logits(columns, student, teacher)
        log_q = reference.logprobs_from(logits, *terms[:3])
        log_p = reference.logprobs_from(taught, *terms[3:6])
        q = log_q.exp()
        gradients = (log_q.sub_(log_p).mul_(q) * beta).addcmul_(q, alpha)
        gradients.addcmul_(log_p.exp_(), gamma, value=-1)
        out[:, : logits.shape[1]] = reference.through_softcap(gradients, logits, student.head)

    return fill


def _logits(columns: slice, *sides: Side) -> list[Tensor]:
    return [reference.head_logits(side.hidden, side.head.columns(columns)) for side in sides]
