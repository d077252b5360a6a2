"""Classifier-free guidance: a Triton kernel and its PyTorch twin."""

from sglang_ext.srt.layers.guidance.mixing import mix, mix_pairs, warm_up

__all__ = ["mix", "mix_pairs", "warm_up"]
