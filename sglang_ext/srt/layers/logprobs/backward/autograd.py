"""One autograd function and one pair of custom operators, which all functions of a head share.

An operator takes only tensors, numbers and lists of them. So a `Call` is flattened on its way
through autograd, and put together again inside the operator.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs.backward.head_gradients import head_gradients
from sglang_ext.srt.layers.logprobs.types import Call, Fill, Head, Side, VocabShard, Wanted

# The values, which have gradients; int64 results, such as the argmax; and the rows' softmax sums.
Outputs = tuple[Tensor, Tensor, Tensor]


class Passes(NamedTuple):
    """The parts in which `fused_logprobs` and `fused_divergence` differ."""

    empty: Callable[[Call], Outputs]  # for `torch.compile`, which needs only their shapes
    forward: Callable[[Call], Outputs]
    filler: Callable[[Call, Outputs, Tensor], Fill]  # given the gradient of the values


# An operator cannot take a function, so it takes its name in this table.
PASSES: dict[str, Passes] = {}


def apply(name: str, call: Call) -> tuple[Tensor, Tensor]:
    """Return the values and the int64 results of `PASSES[name]`, for autograd to follow."""
    tensors = [x for h, head, factor in call.sides for x in (h, head.weight, head.bias, factor)]
    tensors[4:] = [x if x is None else x.detach() for x in tensors[4:]]  # a teacher is a constant
    scales = [float(side.head.scale) for side in call.sides]
    softcaps = [float(side.head.softcap or 0) for side in call.sides]
    options = name, scales, softcaps, call.vocab_size, *call.wanted
    # A shard's collective is any Python function, so `torch.compile` must leave it out.
    run = _Function.apply if call.shard is None else torch.compiler.disable(_Function.apply)
    return run(call.shard, options, *tensors, call.ids)


def _unflatten(
    tensors: list[Any],
    name: str,
    scales: list[float],
    softcaps: list[float],
    vocab_size: int,
    *wanted: Any,
    shard: VocabShard | None = None,
) -> tuple[Passes, Call]:
    sides = []
    for scale, softcap in zip(scales, softcaps, strict=True):
        hidden, weight, bias, factor, *tensors = tensors
        sides.append(Side(hidden, Head(weight, bias, scale, softcap or None), factor))
    return PASSES[name], Call(sides, vocab_size, shard, tensors[0], Wanted(*wanted))


def _forward(*flat: Any, shard: VocabShard | None = None) -> Outputs:
    passes, call = _unflatten(*flat, shard=shard)
    with torch.autocast(call.sides[0].hidden.device.type, enabled=False):
        return passes.forward(call)


def _backward(
    outputs: Any, of_values: Tensor, needs: list[bool], *flat: Any, shard: VocabShard | None = None
) -> list[Tensor]:
    passes, call = _unflatten(*flat, shard=shard)
    with torch.autocast(of_values.device.type, enabled=False):
        return head_gradients(call, needs, passes.filler(call, outputs, of_values))


_FLAT = (
    "Tensor?[] tensors, str name, float[] scales, float[] softcaps, SymInt vocab_size, "
    "SymInt top_k, bool entropy, bool ranks"
)
_FORWARD = f"({_FLAT}) -> (Tensor, Tensor, Tensor)"
_BACKWARD = f"(Tensor[] outputs, Tensor of_values, bool[] needs, {_FLAT}) -> Tensor[]"
_forward_op, _backward_op = (
    torch.library.custom_op(f"sglang_ext::head{run.__name__}", run, mutates_args=(), schema=schema)
    for run, schema in ((_forward, _FORWARD), (_backward, _BACKWARD))
)


@_forward_op.register_fake
def _(*flat: Any) -> Outputs:
    passes, call = _unflatten(*flat)
    return passes.empty(call)


@_backward_op.register_fake
def _(outputs: Any, of_values: Tensor, needs: list[bool], tensors: Any, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(tensors, needs, strict=False) if need]


class _Function(torch.autograd.Function):
    """Only hidden, weight and bias get gradients. A call with a shard skips the operators."""

    @staticmethod
    def forward(ctx: Any, shard: VocabShard | None, options: Any, *tensors: Any) -> Any:
        flat = list(tensors), *options
        outputs = _forward_op(*flat) if shard is None else _forward(*flat, shard=shard)
        ctx.save_for_backward(*outputs, *tensors)
        ctx.shard, ctx.options = shard, options
        return outputs[:2]

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, _: object) -> Any:
        values, integers, norms, *tensors = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[2:5])
        flat: Any = [values, integers, norms], of_values, needs, tensors, *ctx.options
        found = _backward_op(*flat) if ctx.shard is None else _backward(*flat, shard=ctx.shard)
        each = iter(found)
        return tuple([next(each) if need else None for need in ctx.needs_input_grad])
