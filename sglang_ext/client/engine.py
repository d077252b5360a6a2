"""The backend for an Engine, or a TokenizerManager, in this process."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from sglang_ext.client.http import NO_PLUGIN
from sglang_ext.srt import compat

T = TypeVar("T")


class Engine:
    """Has the methods of `http.Server`."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.manager = engine, getattr(engine, "tokenizer_manager", engine)
        if not hasattr(self.manager, "generate_request"):
            raise TypeError(f"expected an Engine, a TokenizerManager or a URL, not {engine!r}")
        if not hasattr(self.manager, "ext_scorer"):
            compat.require()
            raise RuntimeError(f"this engine {NO_PLUGIN}")

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """An Engine answers only on its own event loop, and handles signals only in this thread."""
        if (loop := getattr(self.engine, "loop", None)) is None or loop.is_running():
            work.close()
            raise TypeError(
                "score takes a URL, or an Engine whose event loop is idle: "
                "use `await async_score(...)`"
            )
        return loop.run_until_complete(work)

    async def score(self, body: dict[str, Any]) -> dict[str, Any]:
        return await self.manager.ext_scorer.score(body | {"encoding": "json"})

    def generate(self, **request: Any) -> list[dict[str, Any]]:
        return self.engine.generate(**request)
