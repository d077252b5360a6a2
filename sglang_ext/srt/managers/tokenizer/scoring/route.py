"""Scoring over HTTP: our route, and the same call inside `/generate`, which routers pass on."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack
from http import HTTPStatus
from typing import IO, Any

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from sglang_ext.api import wire
from sglang_ext.api.errors import ItemError, TooLarge
from sglang_ext.api.limits import MAX_BODY_BYTES
from sglang_ext.srt.compat.api import http_server
from sglang_ext.srt.managers import metrics
from sglang_ext.srt.managers.tokenizer import json_pieces

# A client that stops sending its body, or reading its reply, must not keep others waiting.
_IDLE_SECONDS, _LEAST_BYTES_A_SECOND = 60.0, 2**18
_SPOOLED_BYTES = 2**22


async def logprobs(request: Request) -> Response:
    """Score continuations after their contexts, or the assistant turns of conversations."""
    return await answer(request)


async def answer(request: Request, carried: str | None = None) -> Response:
    """The call is the request's body, unless it came `carried` in a field of `/generate`."""
    scorer = http_server.get_global_state().tokenizer_manager.ext_scorer
    refuse = scorer.dispatcher.route.create_error_response
    async with AsyncExitStack() as held, AsyncExitStack() as reading:
        # A body waits on disk, so that a slow upload holds nothing that other calls need.
        file = reading.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_BYTES))  # noqa: SIM115
        if carried is None:
            await _read(request, file)
        else:
            file.write(carried.encode("utf-8", "surrogatepass"))
        if (size := file.tell()) > MAX_BODY_BYTES:
            cause = f"the request is larger than the limit of {MAX_BODY_BYTES} bytes"
            return refuse(cause, TooLarge.__name__, HTTPStatus.REQUEST_ENTITY_TOO_LARGE.value)
        with metrics.waiting():
            await reading.enter_async_context(scorer.body_bytes.take(size))
        file.seek(0)
        file.readinto(body := bytearray(size))
        as_json = wire.MSGPACK not in request.headers.get("Accept", "")
        try:
            reply = await _while_connected(scorer.answer(body, held, request, as_json), request)
        except TooLarge as error:
            return refuse(str(error), TooLarge.__name__)
        except ItemError as error:
            fields = orjson.loads(refuse(str(error)).body) | {"item_error": vars(error)}
            return json_pieces.response(fields, HTTPStatus.BAD_REQUEST)
        except ValueError as error:
            return refuse(str(error))
        response = json_pieces.response(reply) if as_json else await _as_msgpack(reply)
        return _HeldResponse(response, held.pop_all())


async def _as_msgpack(reply: dict[str, Any]) -> Response:
    """It goes in pieces, since a reader that has stalled shows only between two."""
    data, size = memoryview(await asyncio.to_thread(wire.pack, reply)), json_pieces.PIECE_BYTES

    async def pieces() -> AsyncIterator[memoryview]:
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return StreamingResponse(pieces(), 200, {"Content-Length": str(len(data))}, wire.MSGPACK)


class _HeldResponse(Response):
    """A reply that counts as in memory until it is written, or its reader has stalled."""

    def __init__(self, reply: Response, held: AsyncExitStack) -> None:
        super().__init__()
        self.reply, self.held = reply, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        patience = _IDLE_SECONDS  # waiting uses it up, and what the client has read restores it

        async def send_in_time(message: Message) -> None:
            nonlocal patience
            began = time.monotonic()
            await asyncio.wait_for(send(message), patience)
            earned = len(message.get("body", b"")) / _LEAST_BYTES_A_SECOND
            patience = min(patience + earned - (time.monotonic() - began), _IDLE_SECONDS)

        async with self.held:
            await self.reply(scope, receive, send_in_time)


async def _read(request: Request, file: IO[bytes]) -> None:
    """Write the body, up to the first chunk past the limit."""
    chunks = request.stream()
    try:
        while file.tell() <= MAX_BODY_BYTES:
            if not file.write(await asyncio.wait_for(anext(chunks), _IDLE_SECONDS)):
                break
    except TimeoutError:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the body stopped coming") from None
    except ClientDisconnect:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "the client disconnected") from None


async def _while_connected(work: Awaitable[Any], request: Request) -> Any:
    """SGLang looks for a lost client only when an item has waited for seconds."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.ensure_future(work), asyncio.ensure_future(disconnect())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise ValueError("the client disconnected")
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
