"""A head's backward pass, a chunk of the vocabulary at a time.

The logits are computed again, and leave a chunk of their gradients in half precision. One matmul
then finishes that chunk of the weight's gradient, and another adds to the hidden states'.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import ceil_div
from sglang_ext.srt.layers.logprobs import reference
from sglang_ext.srt.layers.logprobs.chunks import all_run_kernels
from sglang_ext.srt.layers.logprobs.types import Call, Fill

_CHUNK_BYTES = 272 << 20
# Below this, the matmul would wait for the float32 sum that it adds to.
_LEAST_COLUMNS = 2048
# A chunk holds whole tiles, and then spare columns that nothing reads.
_TILE, _SPARE = 256, 64
_GATHERED_VALUES = 1 << 22


def head_gradients(call: Call, needs: Sequence[bool], fill: Fill) -> list[Tensor]:
    """Return the gradients of hidden, weight and bias, less those that `needs` leaves out."""
    (hidden, head, _), (_, size), shard = call.sides[0], call.own_ids(), call.shard
    (wants_hidden, wants_weight, wants_bias), weight = needs, head.weight
    size = size if len(hidden) else 0
    of_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32) if wants_hidden else None
    of_weight = weight.new_empty(weight.shape) if wants_weight else None
    of_bias = weight.new_zeros(len(weight), dtype=torch.float32) if wants_bias else None
    inputs = hidden.to(weight.dtype if all_run_kernels(call.sides) else torch.float32)
    _walk(inputs, weight[:size], fill, of_hidden, of_weight, of_bias)
    if of_weight is not None:
        of_weight[size:] = 0
    if shard is not None and of_hidden is not None:
        for part in of_hidden.view(-1).split(_GATHERED_VALUES):
            torch.sum(shard.all_gather(part.clone()), 0, out=part)
    found = (of_hidden, hidden), (of_weight, weight), (of_bias, head.bias)
    return [gradient.to(like) for gradient, like in found if gradient is not None]


def _walk(
    hidden: Tensor,
    weight: Tensor,
    fill: Fill,
    of_hidden: Tensor | None,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
) -> None:
    size, step = len(weight), _chunk_width(hidden, len(weight))
    chunk = hidden.new_empty(len(hidden), step + _SPARE)
    for start in range(0, size, step):
        columns = slice(start, min(size, start + step))
        fill(columns, chunk)
        gradients = chunk[:, : columns.stop - start]
        if of_hidden is not None:
            _add_product(of_hidden, gradients, weight[columns])
        if of_weight is not None and weight.dtype == chunk.dtype:
            torch.mm(gradients.T, hidden, out=of_weight[columns])
        elif of_weight is not None:
            of_weight[columns] = gradients.T @ hidden
        if of_bias is not None:
            of_bias[columns] = gradients.sum(0, dtype=torch.float32)


def _chunk_width(hidden: Tensor, size: int) -> int:
    """Return a width that makes chunks about equal, so the last has work for every processor."""
    if hidden.dtype == torch.float32:
        most = reference.block_rows(max(hidden.shape))
    else:
        most = max(_LEAST_COLUMNS, _CHUNK_BYTES // max(1, 2 * len(hidden)))
    tiles = max(1, ceil_div(size, _TILE))
    chunks = ceil_div(tiles, max(1, most // _TILE))
    return ceil_div(tiles, chunks) * _TILE


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
