"""Fast logprobs for unmodified SGLang. Importing this loads neither torch nor sglang."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_ext.client import Score, async_score, score
    from sglang_ext.data.table import TableScorer as TableScorer
    from sglang_ext.heads import LoadedHead as LoadedHead
    from sglang_ext.heads import load_head as load_head

__all__ = ["Score", "async_score", "score"]
# These need further packages, so `import *` leaves them out.
_OTHERS = {"LoadedHead": ".heads", "load_head": ".heads", "TableScorer": ".data.table"}


def __getattr__(name: str) -> Any:
    """Each part loads when it is first used, so that it needs only its own packages."""
    if name not in (*__all__, *_OTHERS):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_OTHERS.get(name, ".client"), __name__), name)
