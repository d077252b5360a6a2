"""Sums over parts of the vocabulary, from which both divergences follow.

With gaps a = (logit - peak) * factor for one head and b for the other, a part leaves four numbers
for each head: its peak, sum(exp(a)), sum(exp(a) * (a - b)), and its argmax as int32 bits. Then
KL = cross / total - log(total) + log(the other's total).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs.types import FLOOR, Head

# As the peak of a part that has no ids, it gives that part no weight.
NO_PEAK = -3e38


class Side(NamedTuple):
    """The rows of the student or of the teacher. The head is one from `Head.with_factor`."""

    hidden: Tensor
    head: Head
    factor: Tensor

    def rows(self, span: slice) -> "Side":
        return Side(self.hidden[span], self.head, self.factor[span])

    def columns(self, span: slice) -> "Side":
        return Side(self.hidden, self.head.columns(span), self.factor)


def merge(parts: Tensor, factors: Tensor) -> Tensor:
    """[4, 2, N] from `parts` [P, 4, 2, N] in the order of their ids. The student comes first."""
    peaks, totals, crosses, ids = parts.unbind(1)
    peak, owner = peaks.max(0)
    drops = ((peaks - peak) * factors).clamp_(min=FLOOR)
    shrinks = drops.exp()
    totals = totals * shrinks
    cross = (crosses * shrinks + totals * (drops - drops.flip(1))).sum(0)
    argmax = ids.view(torch.int32).gather(0, owner[None])[0]
    return torch.stack([peak, totals.sum(0), cross, argmax.view(torch.float32)])


def finish(merged: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's KL from the other [2, N], its argmax [2, N], its peak and log-sum [2, 2, N]."""
    peak, total, cross, argmax = merged
    log_sum = total.log()
    divergence = (cross / total - (log_sum - log_sum.flip(0))).clamp(min=0)
    return divergence, argmax.view(torch.int32).long(), torch.stack([peak, log_sum], 1)
