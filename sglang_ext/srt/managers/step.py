"""One forward pass, from the scheduler's launch to its result.

The head and the sampler do not know their requests, so they find them here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor


@dataclass
class Step:
    reqs: list[Req]
    deterministic: bool
    is_prefill: bool = False
    # What hands results to their requests, once the copies to the host are complete.
    deliveries: list[Callable[[], None]] = field(default_factory=list)
    prompts_scored: bool = False

    current: ClassVar["Step | None"] = None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        Step.current = self
        try:
            return function(*args, **kwargs)
        finally:
            Step.current = None


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Upload without a host sync."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" and array.size else tensor).to(
        device, non_blocking=True
    )


def to_host(tensor: Tensor) -> Tensor:
    """Start a copy into pinned memory. It is complete when the step's deliveries run."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
