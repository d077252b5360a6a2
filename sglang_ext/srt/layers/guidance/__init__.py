"""Classifier-free guidance: `uncond + scale * (cond - uncond)`, over rows of logits.

Mixing raw logits differs from mixing log-softmax rows by a constant per row, which a softmax
removes.
"""

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import ceil_div, has_kernels

_BLOCK = 2048


def mix(cond: Tensor, uncond: Tensor, scale: Tensor | float, out: Tensor | None = None) -> Tensor:
    """Return the guided logits. A token that either row rules out keeps its conditional logit."""
    ruled_out = cond.isneginf().logical_or_(uncond.isneginf())
    mixed = torch.lerp(uncond, cond, scale, out=out)
    return torch.where(ruled_out, cond, mixed, out=mixed)


def mix_pairs(logits: Tensor, pairs: Tensor, scales: Tensor) -> None:
    """Overwrite each pair's conditional row of `logits` [B, V], in one launch and with no sync.

    `pairs` is int64 [P, 2], a conditional and an unconditional row, and `scales` is float32 [P].
    """
    if not has_kernels(logits.device) or logits.stride(1) != 1:
        cond, uncond = pairs.unbind(1)
        mixed = mix(logits[cond].float(), logits[uncond].float(), scales[:, None])
        logits[cond] = mixed.to(logits.dtype)
        return
    from sglang_ext.srt.layers.guidance.kernels import mix_rows

    vocab = logits.shape[1]
    programs = pairs.shape[0] * ceil_div(vocab, _BLOCK)
    mix_rows[(programs,)](logits, pairs, scales, logits.stride(0), vocab, _BLOCK)


def warm_up(vocab_size: int, device: torch.device | str) -> None:
    logits = torch.zeros(2, vocab_size, device=device)
    mix_pairs(logits, torch.arange(2, device=device)[None], logits.new_ones(1))
