"""Block diffusion: which blocks a pass computes, and the step that fixes some of their tokens."""

from sglang_ext.srt.layers.remasking.canvas import Arrival, Canvas
from sglang_ext.srt.layers.remasking.settings import STRATEGIES, Settings
from sglang_ext.srt.layers.remasking.unmasker import Unmasker

__all__ = ["STRATEGIES", "Arrival", "Canvas", "Settings", "Unmasker"]
