"""The forward and the backward pass of `fused_logprobs`, where autograd records it.

Every logit gets a smooth term through the softmax, and a scored id also its own gradient. At those
few ids the two nearly cancel, so their sum is made in float32 and written over the chunk.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.backward import autograd
from sglang_ext.srt.layers.logprobs.backward.autograd import Outputs
from sglang_ext.srt.layers.logprobs.chunks import runs_kernels, score_head
from sglang_ext.srt.layers.logprobs.types import FLOOR, Call, Fill, Logprobs, Side, Wanted


def recorded_logprobs(call: Call, has_candidates: bool) -> Logprobs:
    out = _views(*autograd.apply("logprobs", call), call.wanted)
    if not has_candidates:
        out = out._replace(candidate_logprobs=None)
    # Copies, so that a caller may reshape them and change them in place.
    dense = torch.contiguous_format
    copies: Any = [part if part is None else part.clone(memory_format=dense) for part in out]
    return Logprobs(*copies)


def _empty(call: Call) -> Outputs:
    """Return the values and the integers that `_views` names, and each row's peak and log-sum."""
    assert call.ids is not None
    (rows, scored), k, factor = call.ids.shape, call.wanted.top_k, call.sides[0].factor
    integers = call.ids.new_zeros(rows, 2 + k)
    return factor.new_zeros(rows, scored + k + 1), integers, factor.new_empty(2, rows)


def _views(values: Tensor, integers: Tensor, wanted: Wanted) -> Logprobs:
    scored = values.shape[1] - wanted.top_k - 1
    return Logprobs(
        logprobs=values[:, 0],
        argmax=integers[:, 0],
        top_logprobs=values[:, scored:-1],
        top_ids=integers[:, 2:],
        candidate_logprobs=values[:, 1:scored],
        entropy=values[:, -1] if wanted.entropy else None,
        ranks=integers[:, 1] if wanted.ranks else None,
    )


def _forward(call: Call) -> Outputs:
    assert call.ids is not None
    values, integers, norms = _empty(call)
    candidate_ids = call.ids[:, 1:] if call.ids.shape[1] > 1 else None
    score_head(call, call.ids[:, 0], candidate_ids, _views(values, integers, call.wanted), norms)
    return values, integers, norms


def _filler(call: Call, outputs: Outputs, of_values: Tensor) -> Fill:
    assert call.ids is not None
    (side,), (values, integers, (peak, log_sum)) = call.sides, outputs
    ids, head, factor = torch.cat([call.ids, integers[:, 2:]], 1), side.head, side.factor
    logprobs, entropy, of_entropy = values[:, :-1], values[:, -1], of_values[:, -1]
    of_logprobs = of_values[:, :-1].where((ids >= 0) & (ids < call.vocab_size), 0)
    alpha, beta = -(of_logprobs.sum(1) + of_entropy * entropy) * factor, -of_entropy * factor
    terms = torch.stack([peak, factor, log_sum, alpha, beta])

    ids, logprobs, own = _merged(ids - call.own_ids()[0], logprobs.clamp(min=FLOOR), of_logprobs)
    exact = reference.smooth_term(logprobs, alpha, beta).addcmul_(own, factor[:, None])
    if head.softcap is not None:
        logits = (logprobs + log_sum[:, None]) / factor[:, None] + peak[:, None]
        exact = reference.through_softcap(exact, logits.clamp_(min=-head.softcap), head)
    smooth = _smooth_filler(side, terms)

    def fill(columns: slice, chunk: Tensor) -> None:
        smooth(columns, chunk)
        spare = chunk.shape[1] - 1
        places = (ids - columns.start).clamp_(-1, spare).remainder_(spare + 1)
        chunk.scatter_(1, places, exact.to(chunk.dtype))

    return fill


def _merged(ids: Tensor, logprobs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids sorted, where each copy of an id has the sum of all copies' gradients."""
    if ids.shape[1] == 1:
        return ids, logprobs, gradients
    ids, order = ids.sort(stable=True)
    first, stop = (torch.searchsorted(ids, ids, right=right) for right in (False, True))
    sums = pad(gradients.gather(1, order), (1, 0)).cumsum(1, dtype=torch.float64)
    totals = sums.gather(1, stop).sub_(sums.gather(1, first))
    return ids, logprobs.gather(1, order.gather(1, first)), totals.float()


def _smooth_filler(side: Side, terms: Tensor) -> Fill:
    if runs_kernels(side.hidden, side.head.weight):
        from sglang_ext.srt.layers.logprobs.backward.kernels import dense_gradients
        from sglang_ext.srt.layers.logprobs.head import operands

        return operands.filler(dense_gradients, terms, operands.dense_side(side))
    rows, head = side.hidden.float(), side.head
    return lambda columns, out: reference.dense_gradients(rows, head.columns(columns), terms, out)


autograd.PASSES["logprobs"] = autograd.Passes(_empty, _forward, _filler)
