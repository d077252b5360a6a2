"""The arguments and the tile sizes of the kernels that sweep over a head's logits."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_ext.srt.layers.device import ceil_div
from sglang_ext.srt.layers.logprobs.types import Fill, Head, Side

SPLITS = 256
# Hidden rows that stay in L2 while the weight streams past them.
_BAND_BYTES = 16 << 20
# Beside a teacher's tile, registers hold this many of a student's columns.
_STUDENT_COLUMNS = 128

# Tuned on an H200. `NARROW_SWEEP` fits cards with less shared memory. `PLAIN_SWEEP` is for cards
# before Hopper, where a descriptor would compile to 2-byte loads.
SWEEP = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4, "TMA": 1}
BLACKWELL_SWEEP = SWEEP | {"BLOCK_N": 128}  # a wider tile spills there
NARROW_SWEEP = SWEEP | {"BLOCK_N": 128, "num_stages": 2}
PLAIN_SWEEP = NARROW_SWEEP | {"TMA": 0, "num_stages": 3}


def dense(tensor: Tensor) -> Tensor:
    """Return `tensor` contiguous and 16-byte aligned, as TMA needs. A model's own is not copied."""
    if tensor.ndim == 2 and tensor.shape[1] % 8:
        tensor = pad(tensor, (0, -tensor.shape[1] % 8))
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def dense_head(head: Head) -> Head:
    bias = None if head.bias is None else dense(head.bias)
    return replace(head, weight=dense(head.weight), bias=bias)


def as_terms(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Return dense rows. For tensor cores, float32 becomes a value and a remainder of `dtype`."""
    if hidden.dtype == torch.float32:
        rounded = hidden.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        hidden = torch.cat([rounded, (hidden - rounded).to(dtype)], 1)
    return dense(hidden)


def dense_side(side: Side) -> Side:
    return Side(as_terms(side.hidden, side.head.weight.dtype), dense_head(side.head), side.factor)


def activation(head: Head) -> tuple[Tensor | None, float, float | None]:
    return head.bias, float(head.scale), None if head.softcap is None else float(head.softcap)


def arguments(tiles: dict[str, int], *sides: Side) -> list[Any]:
    """Return a sweep's first arguments, five for each side. A student's tile comes in parts."""
    found: list[Any] = []
    for (hidden, head, _), parts in zip(sides, (_parts(tiles, sides), 1), strict=False):
        for matrix, height in (hidden, tiles["BLOCK_M"]), (head.weight, tiles["BLOCK_N"] // parts):
            block = [height, tiles["BLOCK_K"]]
            found.append(TensorDescriptor.from_tensor(matrix, block) if tiles["TMA"] else matrix)
        found += activation(head)
    return found


def _parts(tiles: dict[str, int], sides: tuple[Side, ...]) -> int:
    return 1 if len(sides) == 1 else max(1, tiles["BLOCK_N"] // _STUDENT_COLUMNS)


def widths(side: Side, prefix: str = "") -> dict[str, int]:
    width = side.head.weight.shape[1]
    return {f"{prefix}WIDTH": width, f"{prefix}TERMS": side.hidden.shape[1] // width}


def settings(tiles: dict[str, int], *sides: Side) -> dict[str, int]:
    """Return a sweep's compile-time arguments, for one side or for a student and its teacher."""
    width = sum(side.hidden.shape[1] for side in sides)
    band = max(1, _BAND_BYTES // (2 * width * tiles["BLOCK_M"]))
    teacher = widths(sides[1], "T_") | {"PARTS": _parts(tiles, sides)} if sides[1:] else {}
    return tiles | widths(sides[0]) | teacher | {"BAND": band}


def filler(kernel: Any, terms: Tensor, *sides: Side) -> Fill:
    """Return a `Fill` that launches `kernel`. The `sides` must come from `dense_side`."""
    processors, tiles = tiling(terms.device)
    constants = settings(tiles, *sides) | {"PROGRAMS": processors}

    def fill(columns: slice, out: Tensor) -> None:
        heads = arguments(tiles, *(side.columns(columns) for side in sides))
        sizes = len(out), columns.stop - columns.start, out.stride(0)
        kernel[(processors,)](*heads, terms, out, *sizes, **constants)

    return fill


@functools.cache
def tiling(device: torch.device) -> tuple[int, dict[str, int]]:
    """Return the number of multiprocessors, and the tiling that suits them."""
    if device.type != "cuda":  # Triton's interpreter
        return 4, SWEEP
    card: Any = torch.cuda.get_device_properties(device)
    if card.major < 9:
        return card.multi_processor_count, PLAIN_SWEEP
    if card.shared_memory_per_block_optin < 200 << 10:
        return card.multi_processor_count, NARROW_SWEEP
    return card.multi_processor_count, SWEEP if card.major == 9 else BLACKWELL_SWEEP


@functools.cache
def balanced_splits(row_blocks: int, tiles: int, processors: int) -> int:
    """Return the number of vocabulary splits with which the last wave of programs ends soonest."""

    def duration(splits: int) -> float:
        start_up = 0.15  # filling a program's pipeline, in tiles
        return ceil_div(row_blocks * splits, processors) * (ceil_div(tiles, splits) + start_up)

    return min(range(1, min(tiles, SPLITS) + 1), key=duration)
