"""The divergence on a GPU. Each function has its twin in `reference.py`."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.device import ceil_div
from sglang_ext.srt.layers.divergence import kernels
from sglang_ext.srt.layers.logprobs.head import operands
from sglang_ext.srt.layers.logprobs.types import Fill, Side

ROWS = 8192
# A matmul of one step is no loop. Triton would then pipeline the loop around it, whose buffers do
# not fit in shared memory.
_LEAST_WIDTH = 128


def sweep(student: Side, teacher: Side) -> Tensor:
    """Return the sums [P, 4, 2, N] of each split of the vocabulary."""
    rows, vocab = len(student.hidden), len(student.head.weight)
    processors, tiles = operands.tiling(student.hidden.device)
    row_blocks = ceil_div(rows, tiles["BLOCK_M"])
    splits = operands.balanced_splits(row_blocks, ceil_div(vocab, tiles["BLOCK_N"]), processors)
    sums = student.factor.new_empty(splits, 4, 2, rows)
    sides = _dense(student), _dense(teacher)
    factors = torch.stack([student.factor, teacher.factor])
    heads, settings = operands.arguments(tiles, *sides), operands.settings(tiles, *sides)
    launch = kernels.sweep_both[(row_blocks * splits,)]
    launch(*heads, factors, sums, rows, vocab, splits, **settings)
    return sums


def filler(student: Side, teacher: Side, terms: Tensor) -> Fill:
    return operands.filler(kernels.divergence_gradients, terms, _dense(student), _dense(teacher))


def _dense(side: Side) -> Side:
    hidden, head, factor = side
    if (missing := _LEAST_WIDTH - hidden.shape[1]) > 0:
        hidden, weight = pad(hidden, (0, missing)), pad(head.weight, (0, missing))
        head = replace(head, weight=weight)
    return operands.dense_side(Side(hidden, head, factor))
