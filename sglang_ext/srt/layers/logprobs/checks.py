"""The arguments of the tensor functions: checked, and brought into one form."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE, MIN_TEMPERATURE, Head, VocabShard


def checked_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float | None,
    softcap: float | None,
    prefix: str = "",
) -> tuple[Tensor, Head]:
    """Return the rows and their head, cast as autocast would cast them for a linear layer.

    Every head of both public functions comes in here. Errors name an argument with its `prefix`.
    """
    for name, tensor in ("hidden", hidden), ("weight", weight), ("bias", bias):
        if hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"{prefix}{name} is a DTensor. Under FSDP2, call this inside the head's forward, "
                f"where it is whole, or pass {name}.full_tensor(grad_placements=[Partial('avg')]). "
                "Under tensor parallelism, pass its to_local() with shard= and vocab_size="
            )
    if hidden.ndim < 1 or weight.ndim != 2 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{prefix}hidden must be [..., H] and {prefix}weight [V, H], not {list(hidden.shape)} "
            f"and {list(weight.shape)}"
        )
    check_device(f"{prefix}weight", weight, hidden)
    if bias is not None:
        check_device(f"{prefix}bias", bias, hidden)
        if bias.shape != weight.shape[:1]:
            raise ValueError(
                f"{prefix}bias has shape {list(bias.shape)}, which does not fit a weight of "
                f"{list(weight.shape)}"
            )
    for name, value in ("logit_scale", logit_scale), ("softcap", softcap):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{prefix}{name} must be a finite number above 0, not {value}")
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    return flat(hidden, hidden.shape[:-1]), Head(weight, bias, logit_scale or 1.0, softcap)


def check_rows(
    hidden: Tensor,
    temperature: float | Tensor,
    targets: Tensor | None = None,
    candidate_ids: Tensor | None = None,
) -> None:
    rows = hidden.shape[:-1]
    per_row = candidate_ids is not None and candidate_ids.ndim > 1
    for name, tensor, shape in (
        ("targets", targets, rows),
        ("temperature", temperature, rows),
        ("candidate_ids", candidate_ids, rows if per_row else ()),
    ):
        if not isinstance(tensor, Tensor):
            continue
        found = tensor.shape[:-1] if name == "candidate_ids" else tensor.shape
        if found != shape or (tensor.ndim == 0 and rows):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, which does not fit rows of {list(rows)}"
            )
        check_device(name, tensor, hidden)
        if tensor.is_floating_point() and name != "temperature":
            raise ValueError(f"{name} must hold integers, not {tensor.dtype}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{name} wants a gradient, and none is computed for it: detach it")
    if not isinstance(temperature, Tensor) and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a finite number above 0, not {temperature}")


def flat(value: Any, rows: torch.Size) -> Any:
    """Return a tensor with one dimension in place of its leading `rows`. A number stays one."""
    if not isinstance(value, Tensor) or len(rows) == 1:
        return value
    return value.reshape(rows.numel(), *value.shape[len(rows) :])


def unflat(parts: Iterable[Tensor | None], rows: torch.Size) -> list[Any]:
    return [x if x is None else x.reshape((*rows, *x.shape[1:])) for x in parts]


def check_device(name: str, tensor: Tensor, hidden: Tensor) -> None:
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, and hidden on {hidden.device}")


def checked_vocab_size(
    vocab_size: int | None, weight: Tensor, shard: VocabShard | None, name: str = "weight"
) -> int:
    if vocab_size is None and shard is None:
        vocab_size = len(weight)
    if vocab_size is None or vocab_size < 1 or (shard is None and vocab_size > len(weight)):
        raise ValueError(f"vocab_size is {vocab_size}, and {name} has {len(weight)} rows")
    return vocab_size


def inverse(temperature: float | Tensor, rows: Tensor) -> Tensor:
    """Return 1 / temperature for each of the `rows`, as float32 [N]."""
    if isinstance(temperature, Tensor):
        return temperature.float().clamp(MIN_TEMPERATURE, MAX_TEMPERATURE).reciprocal()
    value = 1 / min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    return torch.full((len(rows),), value, dtype=torch.float32, device=rows.device)


def is_recorded(*tensors: Tensor | None) -> bool:
    """Whether autograd or `torch.compile` must see this call."""
    wanted = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return (wanted and torch.is_grad_enabled()) or torch.compiler.is_compiling()
