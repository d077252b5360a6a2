"""The gradients of a row's logits, from those of its logprobs and entropy.

Every logit gets a smooth term through the softmax, and a scored id also its own gradient. At those
few ids the two nearly cancel, so their sum is made in float32 and written over the chunk.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.backward import Fill
from sglang_ext.srt.layers.logprobs.types import FLOOR, Head


def filler(
    hidden: Tensor,
    head: Head,
    factor: Tensor,
    norms: Tensor,
    ids: Tensor,
    logprobs: Tensor,
    of_logprobs: Tensor,
    of_entropy: Tensor,
    kernels: bool,
) -> Fill:
    """`norms` [3, N] are peak, log-sum and entropy. `ids` [N, m] count from this rank's first."""
    peak, log_sum, entropy = norms
    alpha, beta = -(of_logprobs.sum(1) + of_entropy * entropy) * factor, -of_entropy * factor
    terms = torch.stack([peak, factor, log_sum, alpha, beta])

    ids, logprobs, own = _merged(ids, logprobs.clamp(min=FLOOR), of_logprobs)
    exact = reference.smooth_term(logprobs, alpha, beta).addcmul_(own, factor[:, None])
    if head.softcap is not None:
        logits = (logprobs + log_sum[:, None]) / factor[:, None] + peak[:, None]
        exact = reference.through_softcap(exact, logits.clamp_(min=-head.softcap), head)
    dense = _dense_kernel(hidden, head, terms) if kernels else _dense_twin(hidden, head, terms)

    def fill(columns: slice, chunk: Tensor) -> None:
        dense(columns, chunk)
        spare = chunk.shape[1] - 1
        places = (ids - columns.start).clamp_(-1, spare).remainder_(spare + 1)
        chunk.scatter_(1, places, exact.to(chunk.dtype))

    return fill


def _merged(ids: Tensor, logprobs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An id that a row repeats gets the sum of its gradients at each place, with no atomics."""
    if ids.shape[1] == 1:
        return ids, logprobs, gradients
    ids, order = ids.sort(stable=True)
    first, stop = (torch.searchsorted(ids, ids, right=right) for right in (False, True))
    sums = pad(gradients.gather(1, order), (1, 0)).cumsum(1, dtype=torch.float64)
    totals = sums.gather(1, stop).sub_(sums.gather(1, first))
    return ids, logprobs.gather(1, order.gather(1, first)), totals.float()


def _dense_twin(hidden: Tensor, head: Head, terms: Tensor) -> Fill:
    rows = hidden.float()
    return lambda columns, out: reference.dense_gradients(rows, head.columns(columns), terms, out)


def _dense_kernel(hidden: Tensor, head: Head, terms: Tensor) -> Fill:
    from sglang_ext.srt.layers.logprobs import operands
    from sglang_ext.srt.layers.logprobs.gradient_kernels import dense_gradients

    hidden, head = operands.terms(hidden), operands.dense_head(head)
    processors, tiles = operands.tiling(hidden.device)

    def fill(columns: slice, out: Tensor) -> None:
        part = head.columns(columns)
        dense_gradients[(processors,)](
            *operands.arguments(hidden, part, tiles), terms, out,
            len(hidden), len(part.weight), out.stride(0), PROGRAMS=processors,
            **operands.widths(hidden, head), **tiles,
            BAND=operands.band(hidden.shape[1], tiles["BLOCK_M"]),
        )  # fmt: skip

    return fill
