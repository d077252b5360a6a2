"""Classifier-free guidance: `uncond + scale * (cond - uncond)`, over rows of logits.

Mixing raw logits differs from mixing log-softmax rows by a constant per row, which a softmax
removes.
"""

import torch
from torch import Tensor

from sglang_ext.srt.layers.launch import launch
from sglang_ext.srt.layers.logprobs import fused

_BLOCK = 2048


def mix(cond: Tensor, uncond: Tensor, scale: Tensor | float, out: Tensor | None = None) -> Tensor:
    """The guided logits. Where either stream rules a token out, the conditional one decides."""
    ruled_out = cond.isneginf().logical_or_(uncond.isneginf())
    mixed = torch.lerp(uncond, cond, scale, out=out)
    return torch.where(ruled_out, cond, mixed, out=mixed)


def mix_pairs(logits: Tensor, pairs: Tensor, scales: Tensor) -> None:
    """Overwrite each pair's conditional row of `logits` [B, V], in one launch and with no sync.

    `pairs` is int64 [P, 2], a conditional and an unconditional row, and `scales` is float32 [P].
    """
    if not fused.has_kernels(logits):
        cond, uncond = pairs.unbind(1)
        mixed = mix(logits[cond].float(), logits[uncond].float(), scales[:, None])
        logits[cond] = mixed.to(logits.dtype)
        return
    from sglang_ext.srt.layers.guidance.kernels import mix_rows

    vocab, stride = logits.shape[1], logits.stride(0)
    form = logits.device, logits.dtype, vocab, stride, logits.data_ptr() % 16
    programs = pairs.shape[0] * -(-vocab // _BLOCK)
    launch(mix_rows, form, programs, logits, pairs, scales, stride, vocab, _BLOCK)


def warm_up(vocab_size: int, device: torch.device | str) -> None:
    logits = torch.zeros(2, vocab_size, device=device)
    mix_pairs(logits, torch.arange(2, device=device)[None], logits.new_ones(1))
