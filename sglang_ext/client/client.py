"""`Client`: lists of items, scored by a server or an Engine."""

import asyncio
import math
from itertools import accumulate
from typing import Any

import numpy as np

from sglang_ext.api.errors import Code, ItemError, TooLarge
from sglang_ext.api.limits import size
from sglang_ext.api.results import Score
from sglang_ext.client import batching, pipeline
from sglang_ext.client.engine import Engine
from sglang_ext.client.http import RETRIES, Server
from sglang_ext.client.windows import Json, Windows

# A server prepares one call of a long list while it computes another.
_CALLS_IN_FLIGHT = 2
_PROBE = {"items": [{"context": [0], "continuation": [0]}], "tokenize_only": True}


class Client:
    """With `same_model`, every reply must come from `model`, or else from the first reply's."""

    same_model: bool = False
    model: Json | None = None
    _about: Json | None = None

    def __init__(self, target: Any, api_key: str | None = None, retries: int = RETRIES) -> None:
        self.backend = (
            Server(target, api_key, retries) if isinstance(target, str) else Engine(target)
        )
        self.weights = set[str]()  # a label for each server's each set of weights that has scored

    async def score(
        self, items: list[Json], stride: int | None = None, window: int | None = None, **fields: Any
    ) -> list[Score]:
        """Return a score for each item. `fields` are those of a call."""
        if (windows := await self.windows(stride, window)) is None:
            return list(map(_as_score, await self.send_all(items, fields)))
        if (on_error := fields.get("on_error", "raise")) not in ("raise", "skip"):
            raise ValueError('on_error: must be "raise" or "skip"')
        results = await windows.score(self.send_all, items, fields)
        for index, result in enumerate(results):
            if on_error == "raise" and (error := result.get("error")):
                raise ItemError(error["message"], error["code"], index=index)
        return list(map(_as_score, results))

    def tokenize(self, items: list[Json], **fields: Any) -> list[Json]:
        """Return each item's `input_ids` and `positions`, or its `error`."""
        fields |= {"tokenize_only": True, "on_error": "skip"}
        return self.backend.run(self.send_all(items, fields))

    def describe(self) -> Json:
        """Return a reply that has the `model` and its `vocabulary`. Nothing is scored."""
        return self.backend.run(self._call(_PROBE))

    def server_info(self) -> Json:
        return self.backend.run(self._ask_about())["server"]

    def decode(self, rows: list[list[int]]) -> list[str]:
        items = [{"context": [0], "continuation": row} for row in rows]
        fields = {"tokenize_only": True, "return_text": True}
        return [result["text"] for result in self.backend.run(self.send_all(items, fields))]

    def window(self, wanted: int | None = None, name: str = "window") -> int:
        """Return the context window, or the shorter one that the option `name` asks for."""
        return _window(self.server_info()["context_len"], wanted, name)

    async def windows(self, stride: int | None, window: int | None) -> Windows | None:
        if stride is not None:
            about = await self._ask_about()
            length = _window(about["server"]["context_len"], window, "window")
            return Windows(length, stride, about["vocabulary"]["bos"])
        if window is not None:
            raise ValueError("window needs stride")
        return None

    async def send_all(self, items: list[Json], fields: Json) -> list[Json]:
        """Return each item's result, from as many calls as the limits of a call make necessary."""
        places = asyncio.Semaphore(_CALLS_IN_FLIGHT)

        async def send(part: list[Json], first: int) -> list[Json]:
            async with places:
                return await self.send(part, fields, first)

        parts = list(batching.split(items, size, batching.width(fields), batching.LARGEST))
        firsts = accumulate(map(len, parts), initial=0)
        tasks = list(map(asyncio.create_task, map(send, parts, firsts)))
        try:
            return [result for task in tasks for result in await task]
        finally:
            await pipeline.cancel(tasks)

    async def send(self, items: list[Json], fields: Json, first: int = 0) -> list[Json]:
        """Return the results of one call. `first` is its first item's index in the user's list."""
        try:
            return (await self._call({"items": items, **fields}))["results"]
        except ItemError as error:
            raise error.at(first + (error.index or 0)) from None
        except TooLarge as error:  # a template or a proxy has made our estimate too low
            if len(items) == 1:
                alone = ItemError(str(error), Code.TOO_LARGE, index=first)
                if fields.get("on_error") == "skip":
                    return [{"error": alone.as_result()}]
                raise alone from None
        half = len(items) // 2
        results = await self.send(items[:half], fields, first)
        return results + await self.send(items[half:], fields, first + half)

    async def _ask_about(self) -> Json:
        if self._about is None:
            self._about = await self._call(_PROBE | {"return_server_info": True})
        return self._about

    async def _call(self, body: Json) -> Json:
        reply = await self.backend.score(body)
        self.model = self.model or reply["model"]
        self.weights.update(reply.get("weights", ()))
        if self.same_model:
            check_model(self.model, reply["model"])
        return reply


def check_model(earlier: Json, now: Json) -> None:
    for key in (key for key in earlier if key in now and earlier[key] != now[key]):
        what = "model" if key == "name" else f"model {key.replace('_', ' ')}"
        raise RuntimeError(
            f"the earlier results are from another {what}: {earlier[key]}, and not {now[key]}; "
            "--any-model allows that"
        )


def _window(longest: int, wanted: int | None, name: str) -> int:
    if wanted is not None and not (isinstance(wanted, int) and 1 <= wanted <= longest):
        raise ValueError(f"{name} must be from 1 to the context window, {longest}")
    return wanted or longest


def _as_score(result: Json) -> Score:
    if "error" in result:
        return Score(np.empty(0, "i4"), np.empty(0, "f4"), math.nan, False, None, **result)
    # A frozen dataclass's own `__init__` would add a tenth to the time of items of 8 tokens.
    found = object.__new__(Score)
    object.__setattr__(found, "__dict__", result)
    return found
