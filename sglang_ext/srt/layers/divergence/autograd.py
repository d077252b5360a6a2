"""The divergence's two passes, as custom operators."""

from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.divergence import reference, sums
from sglang_ext.srt.layers.divergence.sums import Side
from sglang_ext.srt.layers.logprobs import backward
from sglang_ext.srt.layers.logprobs.chunks import runs_kernels
from sglang_ext.srt.layers.logprobs.operators import head_schema, operator
from sglang_ext.srt.layers.logprobs.types import Head, VocabShard, own_ids

_SIDES = f"{head_schema()}, {head_schema('teacher_')}"


def flat(side: Side) -> tuple[Any, ...]:
    """As the operators take it."""
    head = side.head
    return side.hidden, head.weight, head.bias, side.factor, head.scale, head.softcap


def _side(hidden: Tensor, weight: Tensor, bias: Any, factor: Tensor, *activation: Any) -> Side:
    return Side(hidden, Head(weight, bias, *activation), factor)


def _backend(*sides: Side) -> Any:
    if not all(runs_kernels(side.hidden, side.head.weight) for side in sides):
        return reference
    from sglang_ext.srt.layers.divergence import launchers

    return launchers


def _forward(shard: VocabShard | None, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    student, teacher, vocab_size = _side(*args[:6]), _side(*args[6:12]), args[12]
    first, size = own_ids(len(student.head.weight), vocab_size, shard)
    student, teacher = student.columns(slice(size)), teacher.columns(slice(size))
    backend, factors = _backend(student, teacher), torch.stack([student.factor, teacher.factor])
    merged = factors.new_zeros(4, *factors.shape)
    merged[0] = sums.NO_PEAK
    for start in range(0, len(student.hidden) if size else 0, backend.ROWS):
        span = slice(start, start + backend.ROWS)
        parts = backend.sweep(student.rows(span), teacher.rows(span))
        merged[..., span] = sums.merge(parts, factors[:, span])
    if shard is not None:
        merged[3].view(torch.int32).add_(first)
        merged = sums.merge(shard.all_gather(merged), factors)
    return sums.finish(merged)


def _fake(hidden: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return sums.finish(hidden.new_empty(4, 2, hidden.shape[0], dtype=torch.float32))


def _backward(shard: VocabShard | None, *args: Any) -> list[Tensor]:
    student, teacher = _side(*args[:6]), _side(*args[6:12])
    vocab_size, (reverse_kl, _), norms, (of_reverse, of_forward), wanted = args[12:]
    (peak, log_sum), (teacher_peak, teacher_log_sum) = norms
    beta, gamma = of_reverse * student.factor, of_forward * student.factor
    terms = torch.stack([
        peak, student.factor, log_sum, teacher_peak, teacher.factor, teacher_log_sum,
        gamma - beta * reverse_kl, beta, gamma,
    ])  # fmt: skip
    backend, size = _backend(student, teacher), own_ids(len(args[1]), vocab_size, shard)[1]
    fill, in_half = backend.filler(student, teacher, terms), backend is not reference
    return backward.head_gradients(student.hidden, student.head, size, shard, wanted, fill, in_half)


_forward_op = operator(
    "divergence", f"({_SIDES}, SymInt vocab_size) -> (Tensor, Tensor, Tensor)", _forward, _fake
)
_backward_op = operator(
    "divergence_backward",
    f"({_SIDES}, SymInt vocab_size, Tensor divergences, Tensor norms, Tensor of_divergences, "
    "bool[] wanted) -> Tensor[]",
    _backward,
    backward.fake_gradients,
)


class Divergences(torch.autograd.Function):
    """From two `flat` sides to each one's KL from the other [2, N], and its argmax [2, N]."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        divergences, argmax, norms = _forward_op(args[-1], *args[:-1])
        ctx.save_for_backward(divergences, norms, *args[:4], *args[6:10])
        ctx.options = args[4:6], args[10:13], args[-1]
        return divergences, argmax

    @staticmethod
    def backward(ctx: Any, of_divergences: Tensor, _: object) -> Any:
        divergences, norms, *tensors = ctx.saved_tensors
        activation, others, shard = ctx.options
        found = _backward_op(
            shard, *tensors[:4], *activation, *tensors[4:], *others,
            divergences, norms, of_divergences, list(ctx.needs_input_grad[:3]),
        )  # fmt: skip
        return backward.spread(found, ctx.needs_input_grad)
