"""`score` and `async_score`, for an Engine, a TokenizerManager or a server's URL."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np
import orjson

from sglang_ext import wire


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


def score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> list[Score]:
    """Score each item's continuation after its context.

    `options` are the fields of `POST /v1/logprobs`, such as `top_k`. Raises ValueError on bad
    input, and TimeoutError after `timeout` seconds.
    """
    if isinstance(engine_or_url, str):
        with _http_errors(engine_or_url):
            return _read(
                httpx.post(**_post(engine_or_url, items, options, api_key), timeout=timeout)
            )
    loop = getattr(engine_or_url, "loop", None)
    if loop is None or loop.is_running():
        raise TypeError(
            "score takes a URL, or an Engine whose event loop is idle: use `await async_score(...)`"
        )
    return loop.run_until_complete(async_score(engine_or_url, items, timeout=timeout, **options))


async def async_score(
    engine_or_url: Any,
    items: Iterable[Mapping[str, Any]],
    *,
    api_key: str | None = None,
    timeout: float | None = None,
    **options: Any,
) -> list[Score]:
    """`score` for an event loop. It takes a TokenizerManager too."""
    if isinstance(engine_or_url, str):
        with _http_errors(engine_or_url):
            async with httpx.AsyncClient(timeout=timeout) as client:
                return _read(await client.post(**_post(engine_or_url, items, options, api_key)))

    manager = getattr(engine_or_url, "tokenizer_manager", engine_or_url)
    if not hasattr(manager, "generate_request"):
        raise TypeError(f"expected an Engine, a TokenizerManager or a URL, not {engine_or_url!r}")
    if not hasattr(manager, "ext_scorer"):
        raise RuntimeError("this engine runs without the sglang-ext plugin" + _WHY_NO_PLUGIN)
    async with asyncio.timeout(timeout):
        reply = await manager.ext_scorer.score(_body(items, options) | {"encoding": "json"})
    return [Score(**result) for result in reply["results"]]


_WHY_NO_PLUGIN = ": install it beside SGLang, and check SGLANG_EXT_DISABLE and SGLANG_PLUGINS"


def _body(items: Iterable[Mapping[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    return {"items": items if isinstance(items, str | Mapping) else list(items), **options}


def _post(
    url: str, items: Iterable[Mapping[str, Any]], options: dict[str, Any], api_key: str | None
) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return wire.encode(value) if isinstance(value, np.ndarray) else value.tolist()

    try:
        content = orjson.dumps(_body(items, options) | {"encoding": "base64"}, default=plain)
    except orjson.JSONEncodeError as error:
        raise ValueError(f"the request cannot be sent as JSON: {error}") from None
    headers = {"Content-Type": "application/json"}
    if api_key is not None:
        headers["Authorization"] = f"Bearer {api_key}"
    root = url.rstrip("/").removesuffix("/v1")
    return {"url": f"{root}/v1/logprobs", "content": content, "headers": headers}


@contextmanager
def _http_errors(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise TimeoutError(f"{url} did not answer in time") from error
    except httpx.TransportError as error:
        raise ConnectionError(f"cannot reach {url}: {error}") from error


def _read(response: httpx.Response) -> list[Score]:
    status = response.status_code
    if status == httpx.codes.OK:
        results = orjson.loads(response.content)["results"]
        return [Score(**wire.decode_arrays(result)) for result in results]
    if status == httpx.codes.BAD_REQUEST:
        raise ValueError(response.json()["message"])
    if status == httpx.codes.NOT_FOUND:
        raise RuntimeError(
            f"{response.url} is missing, so the server runs without the sglang-ext plugin"
            + _WHY_NO_PLUGIN
        )
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        raise PermissionError(f"{response.url} wants a valid API key")
    raise RuntimeError(f"{response.url} answered {status}: {response.text}")
