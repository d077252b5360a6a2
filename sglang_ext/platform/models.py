"""What the models of SGLang get wrong on a CPU."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def in_model_dtype(
    original: Callable[..., dict[str, Any]], runner: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Cast a request's `input_embeds`, which SGLang 0.5.23 always makes bf16."""
    inputs = original(runner, *args, **kwargs)
    if "input_embeds" in inputs:
        inputs["input_embeds"] = inputs["input_embeds"].to(runner.dtype)
    return inputs


def scale_routed(original: Callable[..., None], runner: Any, *args: Any, **kwargs: Any) -> None:
    """Scale LLaDA2's routed experts. The model leaves that to a kernel, and the CPU's omits it."""
    original(runner, *args, **kwargs)
    for module in runner.model.modules():
        if type(module).__name__ == "LLaDA2MoeSparseMoeBlock":
            module.experts.register_forward_hook(_scaled)


def _scaled(experts: Any, inputs: Any, output: Tensor) -> Tensor:
    return output * experts.moe_runner_config.routed_scaling_factor
