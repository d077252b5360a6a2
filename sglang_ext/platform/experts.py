"""Scales LLaDA2's routed experts. The model leaves that to a kernel, and the CPU's omits it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def scale_routed(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    original(runner, *args, **kwargs)
    for module in runner.model.modules():
        if type(module).__name__ == "LLaDA2MoeSparseMoeBlock":
            module.experts.register_forward_hook(_scaled)


def _scaled(experts: Any, inputs: Any, output: Tensor) -> Tensor:
    return output * experts.moe_runner_config.routed_scaling_factor
