"""Fast logprobs for unmodified SGLang. Importing this loads neither torch nor sglang."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_ext.client import Score, async_score, score

__all__ = ["Score", "async_score", "score"]


def __getattr__(name: str) -> Any:
    """The client loads when it is first used, so that the kernels need none of its packages."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sglang_ext import client

    return getattr(client, name)
