"""The mathematics, on plain tensors. Nothing here imports sglang."""

from sglang_ext.srt.layers.logprobs.fused import fused_logprobs
from sglang_ext.srt.layers.logprobs.types import Logprobs, VocabShard

__all__ = ["Logprobs", "VocabShard", "fused_logprobs"]
