"""`fused_logprobs` for autograd and `torch.compile`: two custom operators, and what joins them."""

from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import backward, gradients
from sglang_ext.srt.layers.logprobs.chunks import runs_kernels, score_head
from sglang_ext.srt.layers.logprobs.operators import apply, head_schema, operator
from sglang_ext.srt.layers.logprobs.types import Head, Logprobs, VocabShard, Wanted, own_ids


def _empty(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor, scale: float,
    softcap: float | None, ids: Tensor, top_k: int, *_: object,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The logprobs of `ids` and the top k; argmax, rank and top ids; peak, log-sum and entropy."""
    rows, scored = ids.shape
    return (
        factor.new_empty(rows, scored + top_k),
        ids.new_zeros(rows, 2 + top_k),
        factor.new_zeros(3, rows),
    )


def _views(values: Tensor, found: Tensor, entropy: Tensor, wanted: Wanted) -> Logprobs:
    scored = values.shape[1] - wanted.top_k
    return Logprobs(
        values[:, 0], found[:, 0], values[:, scored:], found[:, 2:], values[:, 1:scored],
        entropy if wanted.entropy else None, found[:, 1] if wanted.ranks else None,
    )  # fmt: skip


def _forward(
    shard: VocabShard | None, hidden: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor,
    scale: float, softcap: float | None, ids: Tensor, top_k: int, entropy: bool, ranks: bool,
    vocab_size: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    values, found, norms = _empty(hidden, weight, bias, factor, scale, softcap, ids, top_k)
    out = _views(values, found, norms[2], Wanted(top_k, entropy, ranks))
    head, candidates = Head(weight, bias, scale, softcap), ids[:, 1:] if ids.shape[1] > 1 else None
    score_head(hidden, head, factor, ids[:, 0], candidates, vocab_size, shard, out, norms)
    return values, found, norms


def _backward(
    shard: VocabShard | None, hidden: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor,
    scale: float, softcap: float | None, ids: Tensor, values: Tensor, norms: Tensor,
    of_values: Tensor, of_entropy: Tensor, vocab_size: int, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    head, kernels = Head(weight, bias, scale, softcap), runs_kernels(hidden, weight)
    first, size = own_ids(len(weight), vocab_size, shard)
    of_values = of_values.where((ids >= 0) & (ids < vocab_size), 0)
    fill = gradients.filler(
        hidden, head, factor, norms, ids - first, values, of_values, of_entropy, kernels
    )
    return backward.head_gradients(hidden, head, size, shard, wanted, fill, kernels)


_forward_op = operator(
    "logprobs",
    f"({head_schema()}, Tensor ids, SymInt top_k, bool entropy, bool ranks, "
    "SymInt vocab_size) -> (Tensor, Tensor, Tensor)",
    _forward,
    _empty,
)
_backward_op = operator(
    "logprobs_backward",
    f"({head_schema()}, Tensor ids, Tensor values, Tensor norms, Tensor of_values, "
    "Tensor of_entropy, SymInt vocab_size, bool[] wanted) -> Tensor[]",
    _backward,
    backward.fake_gradients,
)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor,
        scale: float, softcap: float | None, ids: Tensor, top_k: int, entropy: bool, ranks: bool,
        vocab_size: int, shard: VocabShard | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        values, found, norms = _forward_op(
            shard, hidden, weight, bias, factor, scale, softcap, ids, top_k, entropy, ranks,
            vocab_size,
        )  # fmt: skip
        ids = torch.cat([ids, found[:, 2:]], 1)
        ctx.save_for_backward(hidden, weight, bias, factor, ids, values, norms)
        ctx.options = scale, softcap, vocab_size, shard
        return values, norms[2].clone(), found

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, of_entropy: Tensor, _: object) -> Any:
        hidden, weight, bias, factor, ids, values, norms = ctx.saved_tensors
        scale, softcap, vocab_size, shard = ctx.options
        found = _backward_op(
            shard, hidden, weight, bias, factor, scale, softcap, ids, values, norms,
            of_values, of_entropy, vocab_size, list(ctx.needs_input_grad[:3]),
        )  # fmt: skip
        return backward.spread(found, ctx.needs_input_grad)


def logprobs(
    hidden: Tensor,
    head: Head,
    inverse: Tensor,
    targets: Tensor,
    candidate_ids: Tensor | None,
    vocab_size: int,
    shard: VocabShard | None,
    wanted: Wanted,
) -> Logprobs:
    head, factor = head.with_factor(inverse)
    ids = targets.long()[:, None]
    if candidate_ids is not None:
        ids = torch.cat([ids, candidate_ids], 1)
    values, entropy, found = apply(
        _Logprobs, shard, hidden, head.weight, head.bias, factor, head.scale, head.softcap, ids,
        *wanted, vocab_size,
    )  # fmt: skip
    out = _views(values, found, entropy, wanted)
    if candidate_ids is None:
        out = out._replace(candidate_logprobs=None)
    # Copies, so that a caller may reshape them and change them in place.
    dense = torch.contiguous_format
    copies: Any = [part if part is None else part.clone(memory_format=dense) for part in out]
    return Logprobs(*copies)
