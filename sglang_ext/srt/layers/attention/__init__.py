"""Attention that needs no plan from the host: under spans, and over a cache."""

from sglang_ext.srt.layers.attention.launchers import SpanMask, attend, attend_cached, warm_up

__all__ = ["SpanMask", "attend", "attend_cached", "warm_up"]
