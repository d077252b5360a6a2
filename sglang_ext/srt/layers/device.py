"""Which devices run the Triton kernels, the sizes of a launch, and copies with no host sync."""

import numpy as np
import torch
from torch import Tensor

# Every other device runs each kernel's PyTorch twin, in a `reference.py`.
KERNEL_DEVICES = {"cuda"} if torch.version.hip is None else set()


def has_kernels(device: torch.device) -> bool:
    return device.type in KERNEL_DEVICES


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int, least: int = 1) -> int:
    """Round `size` up to a power of two, as Triton's blocks must be."""
    return max(least, 1 << (size - 1).bit_length())


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and array.size:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def to_host(tensor: Tensor) -> Tensor:
    """Start a copy into pinned memory. Read it only once the stream has come this far."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
