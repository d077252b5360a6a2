"""The divergence on a GPU. Each function has its twin in `reference.py`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sglang_ext.srt.layers.divergence import kernels
from sglang_ext.srt.layers.divergence.sums import Side
from sglang_ext.srt.layers.logprobs import operands
from sglang_ext.srt.layers.logprobs.backward import Fill
from sglang_ext.srt.layers.logprobs.operands import ceil_div

ROWS = 8192
_STUDENT_COLUMNS = 128
# A matmul of one step is no loop. Triton would then pipeline the loop around it, whose buffers do
# not fit in shared memory.
_LEAST_WIDTH = 128


def sweep(student: Side, teacher: Side) -> Tensor:
    """The sums [P, 4, 2, N] of each split of the vocabulary."""
    rows, vocab = len(student.hidden), len(student.head.weight)
    processors, tiles = operands.tiling(student.hidden.device)
    row_blocks = ceil_div(rows, tiles["BLOCK_M"])
    splits = operands.balanced_splits(row_blocks, ceil_div(vocab, tiles["BLOCK_N"]), processors)
    sums = student.factor.new_empty(splits, 4, 2, rows)
    heads, settings = _arguments(_dense(student), _dense(teacher), tiles)
    factors = torch.stack([student.factor, teacher.factor])
    kernels.sweep_both[(row_blocks * splits,)](
        *heads, factors, sums, rows, vocab, splits, **settings
    )
    return sums


def filler(student: Side, teacher: Side, terms: Tensor) -> Fill:
    student, teacher = _dense(student), _dense(teacher)
    processors, tiles = operands.tiling(student.hidden.device)

    def fill(columns: slice, out: Tensor) -> None:
        heads, settings = _arguments(student.columns(columns), teacher.columns(columns), tiles)
        kernels.divergence_gradients[(processors,)](
            *heads, terms, out, len(out), columns.stop - columns.start, out.stride(0),
            PROGRAMS=processors, **settings,
        )  # fmt: skip

    return fill


def _dense(side: Side) -> Side:
    hidden, head, factor = side
    if (missing := _LEAST_WIDTH - hidden.shape[1]) > 0:
        hidden, weight = pad(hidden, (0, missing)), pad(head.weight, (0, missing))
        head = replace(head, weight=weight)
    return Side(operands.terms(hidden), operands.dense_head(head), factor)


def _arguments(
    student: Side, teacher: Side, tiles: dict[str, int]
) -> tuple[list[Any], dict[str, int]]:
    parts = max(1, tiles["BLOCK_N"] // _STUDENT_COLUMNS)
    heads = [
        *operands.arguments(student.hidden, student.head, tiles, parts),
        *operands.arguments(teacher.hidden, teacher.head, tiles),
    ]
    width = student.hidden.shape[1] + teacher.hidden.shape[1]
    return heads, tiles | {
        "PARTS": parts,
        "BAND": operands.band(width, tiles["BLOCK_M"]),
        **operands.widths(student.hidden, student.head),
        **operands.widths(teacher.hidden, teacher.head, "T_"),
    }
