"""How rows and a head are handed to a kernel that sweeps their logits, and on which tiles."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_ext.srt.layers.logprobs.types import Head

SPLITS = 256
# Hidden rows that stay in L2 while the weight streams past them.
_BAND_BYTES = 16 << 20

# Tuned on an H200. `NARROW_SWEEP` fits cards with less shared memory. `PLAIN_SWEEP` is for cards
# before Hopper, where a descriptor would compile to 2-byte loads.
SWEEP = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4, "TMA": 1}
NARROW_SWEEP = SWEEP | {"BLOCK_N": 128, "num_stages": 2}
PLAIN_SWEEP = NARROW_SWEEP | {"TMA": 0, "num_stages": 3}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as TMA needs. A model's own tensors are not copied."""
    if tensor.ndim == 2 and tensor.shape[1] % 8:
        tensor = pad(tensor, (0, -tensor.shape[1] % 8))
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def dense_head(head: Head) -> Head:
    bias = None if head.bias is None else dense(head.bias)
    return replace(head, weight=dense(head.weight), bias=bias)


def terms(hidden: Tensor) -> Tensor:
    """Float32 runs on tensor cores as a bf16 value and its bf16 remainder, which hold 16 bits."""
    if hidden.dtype == torch.float32:
        rounded = hidden.bfloat16()
        hidden = torch.cat([rounded, (hidden - rounded).bfloat16()], 1)
    return dense(hidden)


def activation(head: Head) -> tuple[Tensor | None, float, float | None]:
    return head.bias, float(head.scale), None if head.softcap is None else float(head.softcap)


def arguments(hidden: Tensor, head: Head, tiles: dict[str, int], parts: int = 1) -> list[Any]:
    """The first five of a sweep. It takes the weight's columns in `parts` of a tile."""
    heights = (hidden, tiles["BLOCK_M"]), (head.weight, tiles["BLOCK_N"] // parts)
    matrices = (
        TensorDescriptor.from_tensor(matrix, [height, tiles["BLOCK_K"]]) if tiles["TMA"] else matrix
        for matrix, height in heights
    )
    return [*matrices, *activation(head)]


def widths(hidden: Tensor, head: Head, prefix: str = "") -> dict[str, int]:
    width = head.weight.shape[1]
    return {f"{prefix}WIDTH": width, f"{prefix}TERMS": hidden.shape[1] // width}


def band(width: int, block_rows: int) -> int:
    return max(1, _BAND_BYTES // (2 * width * block_rows))


@functools.cache
def tiling(device: torch.device) -> tuple[int, dict[str, int]]:
    """The number of multiprocessors, and the tiling that suits them."""
    if device.type != "cuda":  # Triton's interpreter
        return 4, SWEEP
    card: Any = torch.cuda.get_device_properties(device)
    if card.major < 9:
        return card.multi_processor_count, PLAIN_SWEEP
    roomy = card.shared_memory_per_block_optin >= 200 << 10
    return card.multi_processor_count, SWEEP if roomy else NARROW_SWEEP


@functools.cache
def balanced_splits(row_blocks: int, tiles: int, processors: int) -> int:
    """The number of vocabulary splits with which the last wave of programs ends soonest."""

    def duration(splits: int) -> float:
        start_up = 0.15  # filling a program's pipeline, in tiles
        return ceil_div(row_blocks * splits, processors) * (ceil_div(tiles, splits) + start_up)

    return min(range(1, min(tiles, SPLITS) + 1), key=duration)
