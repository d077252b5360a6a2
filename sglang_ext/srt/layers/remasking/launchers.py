"""The denoising step on a GPU, in two launches. Each function has a twin in `reference.py`."""

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import ceil_div, power_of_two
from sglang_ext.srt.layers.remasking.draw_kernels import draw_rows
from sglang_ext.srt.layers.remasking.fix_kernels import fix_blocks
from sglang_ext.srt.layers.remasking.noise import LANES


def draw(
    logits: Tensor, masked: Tensor, steps: Tensor, positions: Tensor, table: Tensor, mask_id: int
) -> Tensor:
    draws = logits.new_empty(*masked.shape, 4, dtype=torch.float32)
    (rows, vocab), stride = logits.shape, logits.stride(0)
    aligned = (logits.data_ptr() | stride * logits.element_size()) % 16 == 0
    draw_rows[(rows,)](
        logits, masked, steps, positions, table, draws, mask_id if 0 <= mask_id < vocab else -1,
        masked.shape[1], stride, vocab, power_of_two(ceil_div(vocab, LANES), 16), aligned,
    )  # fmt: skip
    return draws


def fix(draws: Tensor, tokens: Tensor, masked: Tensor, steps: Tensor, table: Tensor) -> Tensor:
    records = tokens.new_empty(*tokens.shape, 2, dtype=torch.int32)
    block, places = tokens.shape[1], power_of_two(tokens.shape[1], 16)
    fix_blocks[(len(tokens),)](draws, tokens, masked, steps, table, records, block, places)
    return records
