"""`score` and `async_score`, for an Engine, a TokenizerManager or a server's URL."""

import asyncio
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import httpx
import msgspec
import numpy as np

from sglang_ext import wire
from sglang_ext.srt import compat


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
        call = _Call(engine_or_url, items, options, api_key)
        with _http_errors(engine_or_url), httpx.Client(timeout=timeout) as client:
            if call.routed is None:
                call.learn_route(client.get(call.url, headers=call.headers))
            response = client.post(**call.request())
        return call.read(response)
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
        call = _Call(engine_or_url, items, options, api_key)
        with _http_errors(engine_or_url):
            async with httpx.AsyncClient(timeout=timeout) as client:
                if call.routed is None:
                    call.learn_route(await client.get(call.url, headers=call.headers))
                response = await client.post(**call.request())
        return call.read(response)

    manager = getattr(engine_or_url, "tokenizer_manager", engine_or_url)
    if not hasattr(manager, "generate_request"):
        raise TypeError(f"expected an Engine, a TokenizerManager or a URL, not {engine_or_url!r}")
    if not hasattr(manager, "ext_scorer"):
        compat.require()
        raise RuntimeError("this engine runs without the sglang-ext plugin" + _WHY_NO_PLUGIN)
    async with asyncio.timeout(timeout):
        reply = await manager.ext_scorer.score(_body(items, options) | {"encoding": "json"})
    return [Score(**result) for result in reply["results"]]


_WHY_NO_PLUGIN = ": install it beside SGLang, and check SGLANG_EXT_DISABLE and SGLANG_PLUGINS"


def _body(items: Iterable[Mapping[str, Any]], options: dict[str, Any]) -> dict[str, Any]:
    return {"items": items if isinstance(items, str | Mapping) else list(items), **options}


class _Call:
    """A call over HTTP. A router knows only SGLang's routes, so there it rides in `/generate`."""

    _known: ClassVar[dict[str, bool]] = {}  # whether each root that has scored is a router

    def __init__(
        self,
        url: str,
        items: Iterable[Mapping[str, Any]],
        options: dict[str, Any],
        api_key: str | None,
    ) -> None:
        def plain(value: Any) -> Any:
            return wire.encode(value) if isinstance(value, np.ndarray) else value.tolist()

        body = _body(items, options) | {"encoding": "base64"}
        try:
            self.body = msgspec.json.encode(body, enc_hook=plain)
        except (AttributeError, TypeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"the request cannot be sent as JSON: {error}") from None
        self.root = url.rstrip("/").removesuffix("/v1")
        self.url, self.routed = f"{self.root}/v1/logprobs", self._known.get(self.root)
        self.headers = {"Content-Type": "application/json"}
        if api_key is not None:
            self.headers["Authorization"] = f"Bearer {api_key}"

    def learn_route(self, probe: httpx.Response) -> None:
        """The probe has no body, since a router hangs up on one that it has no route for."""
        self.routed = probe.status_code == httpx.codes.NOT_FOUND

    def request(self) -> dict[str, Any]:
        if not self.routed:
            return {"url": self.url, "content": self.body, "headers": self.headers}
        carrier = {
            # The server ignores these. They spread calls over a cache-aware router's servers.
            "input_ids": list(hashlib.blake2b(self.body, digest_size=4).digest()),
            "sampling_params": {"max_new_tokens": 0},
            "extra_key": wire.CALL_PREFIX + self.body.decode(),
        }
        content = msgspec.json.encode(carrier)
        return {"url": f"{self.root}/generate", "content": content, "headers": self.headers}

    def read(self, response: httpx.Response) -> list[Score]:
        status = response.status_code
        reply = msgspec.json.decode(response.content) if status == httpx.codes.OK else {}
        if "results" in reply:
            self._known[self.root] = bool(self.routed)
            return [Score(**wire.decode_arrays(result)) for result in reply["results"]]
        self._known.pop(self.root, None)
        if status in (httpx.codes.OK, httpx.codes.NOT_FOUND):
            raise RuntimeError(f"{self.root} runs without the sglang-ext plugin" + _WHY_NO_PLUGIN)
        if status == httpx.codes.BAD_REQUEST and "message" in response.json():
            raise ValueError(response.json()["message"])
        if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            raise ValueError(f"the call is too large, at {len(self.body)} bytes: split it")
        if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise PermissionError(f"{response.url} wants a valid API key")
        raise RuntimeError(f"{response.url} answered {status}: {response.text}")


@contextmanager
def _http_errors(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise TimeoutError(f"{url} did not answer in time") from error
    except httpx.TransportError as error:
        raise ConnectionError(f"cannot reach {url}: {error}") from error
