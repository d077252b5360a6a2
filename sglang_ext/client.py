"""`score` and `async_score`, for an Engine, a TokenizerManager or a server's URL."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from sglang_ext import remote
from sglang_ext.api import calls
from sglang_ext.api.errors import TooLarge
from sglang_ext.srt import compat

T = TypeVar("T")
Reply = dict[str, Any]
# A server prepares one call while it computes another.
_CALLS_IN_FLIGHT = 2
_NAMES_ITEM = re.compile(r"^items\[(\d+)\](\.|: )")


@dataclass(frozen=True, eq=False)
class Score:
    """The scores of an item's n continuation tokens. What was not asked for is None."""

    token_ids: np.ndarray  # int32 [n]
    logprobs: np.ndarray  # float32 [n]
    sum_logprob: float
    is_greedy: bool
    weight_version: str | None
    top_ids: np.ndarray | None = None  # int32 [n, k]
    top_logprobs: np.ndarray | None = None  # float32 [n, k]
    candidate_logprobs: np.ndarray | None = None  # float32 [n, m]
    entropy: np.ndarray | None = None  # float32 [n]
    ranks: np.ndarray | None = None  # int32 [n]
    input_ids: np.ndarray | None = None  # int32 [L], the whole sequence
    positions: np.ndarray | None = None  # int32 [n], of the scored tokens in it
    hidden_states: np.ndarray | None = None  # float32 [n, H], the head's input


_ABSENT = dict.fromkeys(Score.__dataclass_fields__)


def as_score(result: Reply) -> Score:
    """`Score(**result)` in a fifth of the time."""
    found = object.__new__(Score)
    found.__dict__.update(_ABSENT)
    found.__dict__.update(result)
    return found


def score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    retries: int = remote.RETRIES,
    **options: Any,
) -> list[Score]:
    """Score each item: a continuation after its context, or a conversation's assistant turns.

    `options` are the fields of `POST /v1/logprobs`, such as `top_k`. Raises ValueError on bad
    input, and TimeoutError after `timeout` seconds.
    """
    loop = getattr(engine_or_url, "loop", None)
    if not isinstance(engine_or_url, str) and (loop is None or loop.is_running()):
        raise TypeError(
            "score takes a URL, or an Engine whose event loop is idle: use `await async_score(...)`"
        )
    work = async_score(
        engine_or_url, _listed(items), api_key=api_key, timeout=timeout, retries=retries, **options
    )
    return wait(engine_or_url, work)


def wait(target: Any, work: Coroutine[Any, Any, T]) -> T:
    """An Engine answers only on its own event loop."""
    return remote.wait(work) if isinstance(target, str) else target.loop.run_until_complete(work)


async def async_score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    retries: int = remote.RETRIES,
    **options: Any,
) -> list[Score]:
    """`score` for an event loop. It takes a TokenizerManager too."""
    if "tokenize_only" in options:
        raise ValueError("tokenize_only gives no scores: use return_input_ids")
    try:
        async with asyncio.timeout(timeout):
            replies = await ask(sender(engine_or_url, api_key, retries), _listed(items), options)
    except TimeoutError:
        raise TimeoutError(f"no result came within {timeout} seconds") from None
    return [as_score(result) for reply in replies for result in reply["results"]]


def sender(target: Any, api_key: str | None, retries: int) -> Callable[[Reply], Awaitable[Reply]]:
    """A function that makes one call."""
    if isinstance(target, str):
        server = remote.Server(target, api_key, retries)
        return lambda body: asyncio.wrap_future(remote.submit(server.score(body)))
    manager = getattr(target, "tokenizer_manager", target)
    if not hasattr(manager, "generate_request"):
        raise TypeError(f"expected an Engine, a TokenizerManager or a URL, not {target!r}")
    if not hasattr(manager, "ext_scorer"):
        compat.require()
        raise RuntimeError("this engine runs without the sglang-ext plugin" + remote.WHY_NO_PLUGIN)
    return lambda body: manager.ext_scorer.score(body | {"encoding": "json"})


async def ask(
    send: Callable[[Reply], Awaitable[Reply]], items: Any, options: Mapping[str, Any]
) -> list[Reply]:
    """The replies to as many calls as the limits of one make necessary."""
    if not isinstance(items, list) or not items:  # the server says what is wrong with it
        return [await send({"items": items, **options})]
    places = asyncio.Semaphore(_CALLS_IN_FLIGHT)

    async def call(first: int, stop: int) -> list[Reply]:
        try:
            async with places:
                return [await send({"items": items[first:stop], **options})]
        except ValueError as error:
            if not isinstance(error, TooLarge) or stop - first == 1:
                cause = str(error)
                if isinstance(error, TooLarge) and not blamed(error):
                    cause = f"items[0]: {cause}"
                renamed = _NAMES_ITEM.sub(lambda m: f"items[{first + int(m[1])}]{m[2]}", cause)
                raise ValueError(renamed) from None
        middle = (first + stop) // 2  # a template or a proxy has made our estimate too low
        return await between([first, middle, stop])

    async def between(bounds: Iterable[int]) -> list[Reply]:
        tasks = []
        try:
            for first, stop in pairwise(bounds):
                tasks.append(asyncio.create_task(call(first, stop)))
            return [reply for task in tasks for reply in await task]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    parts = calls.split(items, calls.size, calls.width(options), calls.LARGEST)
    return await between(accumulate(map(len, parts), initial=0))


def blamed(error: ValueError) -> tuple[int, str] | None:
    """The item that an error names, and what is wrong with it."""
    found = _NAMES_ITEM.match(str(error))
    return found and (int(found[1]), str(error)[found.end() :])


def _listed(items: Iterable[Mapping[str, Any]]) -> Any:
    return items if isinstance(items, str | Mapping | list) else list(items)
