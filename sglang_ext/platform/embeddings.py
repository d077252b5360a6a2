"""Casts a request's `input_embeds` to the model's type. SGLang 0.5.23 always makes them bf16."""

from collections.abc import Callable
from typing import Any


def in_model_dtype(
    original: Callable[..., dict[str, Any]], runner: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    inputs = original(runner, *args, **kwargs)
    if "input_embeds" in inputs:
        inputs["input_embeds"] = inputs["input_embeds"].to(runner.dtype)
    return inputs
