"""Custom operators, which `torch.compile` takes whole, for functions that also take a shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs.types import VocabShard


def head_schema(prefix: str = "") -> str:
    """Rows, their head and their factors, as the first arguments of an operator."""
    return (
        f"Tensor {prefix}hidden, Tensor {prefix}weight, Tensor? {prefix}bias, "
        f"Tensor {prefix}factor, float {prefix}scale, float? {prefix}softcap"
    )


def operator(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `run`, whose first argument is a shard or None, and the rest as `schema` says."""

    def exactly(shard: VocabShard | None, hidden: Tensor, *args: Any) -> Any:
        with torch.autocast(hidden.device.type, enabled=False):
            return run(shard, hidden, *args)

    whole = torch.library.custom_op(
        f"sglang_ext::{name}", lambda *args: exactly(None, *args), mutates_args=(), schema=schema
    )
    whole.register_fake(fake)
    return lambda shard, *args: whole(*args) if shard is None else exactly(shard, *args)


def apply(function: Any, shard: VocabShard | None, *args: Any) -> Any:
    """A shard's collective is any Python function, so `torch.compile` must leave it out."""
    if shard is None:
        return function.apply(*args, shard)
    return torch.compiler.disable(function.apply)(*args, shard)
