"""The Engines that the command, `TableScorer` and the lm-eval model start."""

from typing import Any

from sglang_ext.srt import compat


def start(**options: Any) -> Any:
    """Return a new `sglang.Engine`, with what it has loaded set aside from garbage collection.

    A collection of all that takes half a second, and would come every 50,000 items or so.
    """
    compat.require()
    import sglang

    engine = sglang.Engine(**options)
    if not engine.loop.is_running():  # else the client says what is wrong
        engine.freeze_gc()
    return engine
