"""The mathematics, on plain tensors. Nothing here imports sglang."""

from sglang_ext.srt.layers.divergence.fused import Divergence, fused_divergence
from sglang_ext.srt.layers.logprobs.accepted import accepted_rows
from sglang_ext.srt.layers.logprobs.fused import fused_logprobs
from sglang_ext.srt.layers.logprobs.types import Logprobs, VocabShard

__all__ = [
    "Divergence",
    "Logprobs",
    "VocabShard",
    "accepted_rows",
    "fused_divergence",
    "fused_logprobs",
]
