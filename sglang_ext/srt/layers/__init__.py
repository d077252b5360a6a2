"""The mathematics, on plain tensors. Nothing here imports sglang."""

from sglang_ext.srt.layers.logprobs.accepted import accepted_rows
from sglang_ext.srt.layers.logprobs.fused import fused_logprobs
from sglang_ext.srt.layers.logprobs.types import Logprobs, VocabShard

__all__ = ["Logprobs", "VocabShard", "accepted_rows", "fused_logprobs"]
