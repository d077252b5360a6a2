"""Gated delta layers, as in Qwen3.5, over a tree of sequences."""

from sglang_ext.srt.layers.delta.launchers import gated_delta, warm_up
from sglang_ext.srt.layers.delta.reference import Layer
from sglang_ext.srt.layers.delta.tree import Tree

__all__ = ["Layer", "Tree", "gated_delta", "warm_up"]
