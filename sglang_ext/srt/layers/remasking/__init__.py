"""A denoising step of block diffusion: draw a token at each masked position, then fix some."""

from sglang_ext.srt.layers.remasking.settings import STRATEGIES, Settings
from sglang_ext.srt.layers.remasking.unmasker import Unmasker, warm_up

__all__ = ["STRATEGIES", "Settings", "Unmasker", "warm_up"]
