"""Scoring calls over HTTP, on connections that are kept, with retries."""

import asyncio
import functools
import hashlib
import itertools
import logging
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx
import msgspec
import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.errors import TooLarge

T = TypeVar("T")
logger = logging.getLogger(__name__)

RETRIES = 8
WHY_NO_PLUGIN = ": install it beside SGLang, and check SGLANG_EXT_DISABLE and SGLANG_PLUGINS"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
# A URL that has never answered is more likely wrong than restarting.
_RETRIES_OF_STRANGERS = 3
_PASSING = 429, 502, 503, 504

_answered: set[str] = set()
_is_router: dict[str, bool] = {}  # of each root that has scored


def root_of(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1/logprobs").removesuffix("/v1")


def headers(api_key: str | None) -> dict[str, str]:
    """The key is checked here, since the error of httpx would show it."""
    if not (key := (api_key or "").strip()):
        return {}
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key holds a character that no key can have")
    return {"Authorization": f"Bearer {key}"}


@functools.cache
def _pool() -> tuple[asyncio.AbstractEventLoop, httpx.AsyncClient]:
    """Connections belong to one event loop, so a loop of our own serves every caller's."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sglang-ext-http", daemon=True).start()
    # They are dropped before uvicorn's five seconds, so that a server seldom closes one in use.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=4)
    return loop, httpx.AsyncClient(timeout=httpx.Timeout(None, connect=30), limits=limits)


os.register_at_fork(after_in_child=_pool.cache_clear)
_starting = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine that uses `Server` where the connections live."""
    with _starting:
        loop, _ = _pool()
    return asyncio.run_coroutine_threadsafe(work, loop)


def wait(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


class Server:
    def __init__(self, url: str, api_key: str | None, retries: int = RETRIES) -> None:
        self.root, self.retries = root_of(url), retries
        self.headers = {"Content-Type": "application/json"} | headers(api_key)

    async def score(self, body: dict[str, Any]) -> dict[str, Any]:
        """A router knows only SGLang's routes, so there the call rides in `/generate`."""
        content = _encode(body | {"encoding": "base64"})
        if (routed := _is_router.get(self.root)) is None:
            # The probe has no body, since a router hangs up on one that it has no route for.
            routed = (await self.ask("/v1/logprobs")).status_code == httpx.codes.NOT_FOUND
        if routed:
            response = await self.ask("/generate", _carried(content))
        else:
            response = await self.ask("/v1/logprobs", content)
        reply = msgspec.json.decode(response.content) if response.is_success else {}
        if "results" not in reply:
            _is_router.pop(self.root, None)
            if response.is_success or response.status_code == httpx.codes.NOT_FOUND:
                raise RuntimeError(f"{self.root} runs without the sglang-ext plugin{WHY_NO_PLUGIN}")
            raise failure(response)
        _is_router[self.root] = routed
        response._content = b""  # httpx leaves it in a reference cycle, and it is large
        return reply | {"results": [wire.decode_arrays(result) for result in reply["results"]]}

    async def ask(self, route: str, content: bytes | None = None) -> httpx.Response:
        """A GET, or with content a POST. Either is repeated while the server is away or busy."""
        method, (_, client) = "GET" if content is None else "POST", _pool()
        for attempt in itertools.count():
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE)
            try:
                response = await client.request(
                    method, self.root + route, content=content, headers=self.headers
                )
            except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
                raise ConnectionError(f"cannot reach {self.root}: {error}") from error
            except httpx.TransportError as error:
                cause = str(error) or "the connection was lost"
                hopeless = self.root not in _answered and attempt >= _RETRIES_OF_STRANGERS
                if hopeless or attempt >= self.retries:
                    raise ConnectionError(f"cannot reach {self.root}: {cause}") from error
            else:
                _answered.add(self.root)
                if response.status_code not in _PASSING or attempt >= self.retries:
                    return response
                cause, asked = f"status {response.status_code}", response.headers.get("Retry-After")
                pause = max(pause, min(int(asked), 60)) if asked and asked.isdecimal() else pause
            if attempt >= _RETRIES_OF_STRANGERS:
                logger.warning("%s: %s; trying again in %g s", self.root, cause, pause)
            await asyncio.sleep(pause)
        raise AssertionError


def failure(response: httpx.Response) -> Exception:
    status = response.status_code
    if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        return TooLarge(f"the call is too large, at {len(response.request.content)} bytes")
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        return PermissionError(f"{response.url} wants a valid API key")
    if status == httpx.codes.BAD_REQUEST and "json" in response.headers.get("Content-Type", ""):
        error = response.json().get("error", response.json())
        if isinstance(error, dict) and "message" in error:
            kind = TooLarge if error.get("type") == TooLarge.__name__ else ValueError
            return kind(error["message"])
    return RuntimeError(f"{response.url} answered {status}: {response.text}")


def _encode(body: dict[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        return wire.encode(value) if isinstance(value, np.ndarray) else value.tolist()

    try:
        return msgspec.json.encode(body, enc_hook=plain)
    except (AttributeError, TypeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"the request cannot be sent as JSON: {error}") from None


def _carried(content: bytes) -> bytes:
    carrier = {
        # The server ignores these. They spread calls over a cache-aware router's servers.
        "input_ids": list(hashlib.blake2b(content, digest_size=4).digest()),
        "sampling_params": {"max_new_tokens": 0},
        "extra_key": wire.CALL_PREFIX + content.decode(),
    }
    return msgspec.json.encode(carrier)
