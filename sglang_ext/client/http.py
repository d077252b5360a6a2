"""The backend for a URL: calls over HTTP, on connections that are kept, with retries."""

import asyncio
import functools
import hashlib
import logging
import os
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx
import msgspec
import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.errors import ItemError, TooLarge

T = TypeVar("T")
logger = logging.getLogger(__name__)

RETRIES = 8
NO_PLUGIN = (
    "runs without the sglang-ext plugin: install it beside SGLang, and check SGLANG_EXT_DISABLE "
    "and SGLANG_PLUGINS"
)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30
# A URL that has never answered is more likely wrong than restarting.
_FIRST_CONTACT_RETRIES = 3
_BUSY = 429, 502, 503, 504
# A call may take any time, but a host that has not acknowledged us for a minute is gone.
_PROBING = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 9, "TCP_USER_TIMEOUT": 60_000}

# For each URL that has answered: whether it is a router, or None while that is unknown.
_is_router: dict[str, bool | None] = {}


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


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop, _ = _pool()
    return asyncio.run_coroutine_threadsafe(work, loop)


class Server:
    """Its public coroutines may be awaited on any event loop."""

    def __init__(self, url: str, api_key: str | None, retries: int) -> None:
        self.root = url.strip().rstrip("/").removesuffix("/v1/logprobs").removesuffix("/v1")
        self.retries, self.headers = retries, {"Content-Type": "application/json"}
        self.headers["Accept"] = f"{wire.MSGPACK}, application/json"  # a router may drop this
        if key := (api_key or os.environ.get("SGLANG_API_KEY", "")).strip():
            if not (key.isascii() and key.isprintable()):  # the error of httpx would show the key
                raise ValueError("the API key holds a character that no key can have")
            self.headers["Authorization"] = f"Bearer {key}"

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = _submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after an interrupt

    async def score(self, body: dict[str, Any]) -> dict[str, Any]:
        return await asyncio.wrap_future(_submit(self._score(body)))

    def generate(self, **body: Any) -> list[dict[str, Any]]:
        if not (response := self.run(self._request("/generate", _encode(body)))).is_success:
            raise _failure(response)
        return response.json()

    async def _score(self, body: dict[str, Any]) -> dict[str, Any]:
        """A router knows only SGLang's routes, so there the call rides in `/generate`."""
        content = _encode(body | {"encoding": "base64"})
        if (routed := _is_router.get(self.root)) is None:
            # The probe has no body, since a router hangs up on one that it has no route for.
            routed = (await self._request("/v1/logprobs")).status_code == httpx.codes.NOT_FOUND
        if routed:
            response = await self._request("/generate", _as_generate(content))
        else:
            response = await self._request("/v1/logprobs", content)
        reply = _decoded(response) if response.is_success else {}
        _is_router[self.root] = routed if "results" in reply else None
        if "results" not in reply:
            if response.is_success or response.status_code == httpx.codes.NOT_FOUND:
                raise RuntimeError(f"{self.root} {NO_PLUGIN}")
            raise _failure(response)
        response._content = b""  # httpx leaves it in a reference cycle, and it is large
        return reply

    async def _request(self, route: str, content: bytes | None = None) -> httpx.Response:
        """Send a GET, or with content a POST, and repeat it while the server is away or busy."""
        method, (_, client), attempt = "GET" if content is None else "POST", _pool(), 0
        url = self.root + route
        while True:
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE)
            try:
                response = await client.request(
                    method, url, content=content, headers=self.headers, extensions={"trace": _watch}
                )
            except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
                raise ConnectionError(f"cannot reach {self.root}: {error}") from error
            except httpx.TransportError as error:
                cause = str(error) or "the connection was lost"
                hopeless = self.root not in _is_router and attempt >= _FIRST_CONTACT_RETRIES
                if hopeless or attempt >= self.retries:
                    raise ConnectionError(f"cannot reach {self.root}: {cause}") from error
            else:
                _is_router.setdefault(self.root, None)
                if response.status_code not in _BUSY or attempt >= self.retries:
                    return response
                cause, asked = f"status {response.status_code}", response.headers.get("Retry-After")
                pause = max(pause, min(int(asked), 60)) if asked and asked.isdecimal() else pause
            if (attempt := attempt + 1) > _FIRST_CONTACT_RETRIES:
                logger.warning("%s: %s; trying again in %g s", self.root, cause, pause)
            await asyncio.sleep(pause)


async def _watch(event: str, info: dict[str, Any]) -> None:
    """Have the system probe each connection. A transport of our own would ignore $HTTPS_PROXY."""
    if event == "connection.connect_tcp.complete":
        connection = info["return_value"].get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _PROBING.keys() & vars(socket):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBING[name])


def _decoded(response: httpx.Response) -> dict[str, Any]:
    if response.headers.get("Content-Type") == wire.MSGPACK:
        return wire.unpack(response.content)
    if "results" in (reply := msgspec.json.decode(response.content)):
        reply["results"] = list(map(wire.decode_arrays, reply["results"]))
    return reply


def _failure(response: httpx.Response) -> Exception:
    status = response.status_code
    if status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
        return TooLarge(f"the call is too large, at {len(response.request.content)} bytes")
    if status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        return PermissionError(f"{response.url} wants a valid API key")
    if status == httpx.codes.BAD_REQUEST and "json" in response.headers.get("Content-Type", ""):
        error = response.json().get("error", response.json())
        if isinstance(error, dict) and "item_error" in error:
            return ItemError(**error["item_error"])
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


def _as_generate(content: bytes) -> bytes:
    carrier = {
        # The server ignores these. They spread calls over a cache-aware router's servers.
        "input_ids": list(hashlib.blake2b(content, digest_size=4).digest()),
        "sampling_params": {"max_new_tokens": 0},
        "extra_key": wire.CALL_PREFIX + content.decode(),
    }
    return msgspec.json.encode(carrier)
