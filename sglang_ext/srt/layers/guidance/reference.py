"""Guidance in plain PyTorch."""

import torch
from torch import Tensor


def mix(cond: Tensor, uncond: Tensor, scale: Tensor | float, out: Tensor | None = None) -> Tensor:
    """The guided logits. Where either stream rules a token out, the conditional one decides."""
    ruled_out = cond.isneginf().logical_or_(uncond.isneginf())
    mixed = torch.lerp(uncond, cond, scale, out=out)
    return torch.where(ruled_out, cond, mixed, out=mixed)


def mix_pairs(logits: Tensor, pairs: Tensor, scales: Tensor) -> None:
    cond, uncond = pairs.unbind(1)
    mixed = mix(logits[cond].float(), logits[uncond].float(), scales[:, None])
    logits[cond] = mixed.to(logits.dtype)
