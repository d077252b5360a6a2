"""Attention that needs no plan from the host: under spans, and over a cache."""

from sglang_ext.srt.layers.attention.launchers import SpanMask, attend, attend_cached, warm_up
from sglang_ext.srt.layers.attention.reference import Form

__all__ = ["Form", "SpanMask", "attend", "attend_cached", "warm_up"]
