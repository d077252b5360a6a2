"""Fast logprobs for unmodified SGLang. Importing this loads neither torch nor sglang."""

from sglang_ext.client import Score, async_score, score

__all__ = ["Score", "async_score", "score"]
