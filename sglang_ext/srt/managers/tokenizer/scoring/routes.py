"""Scoring over HTTP: our route, and the same call inside `/generate`, which routers pass on."""

import asyncio
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from http import HTTPStatus
from typing import Any

from fastapi import Depends, HTTPException, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sglang_ext.api.calls import MAX_BODY_BYTES
from sglang_ext.api.errors import TooLarge
from sglang_ext.srt.compat.api import http_server
from sglang_ext.srt.managers.tokenizer import json_pieces
from sglang_ext.srt.managers.tokenizer.request import openai
from sglang_ext.srt.managers.tokenizer.scoring import openapi

# A client that stops in mid-body must not keep its share of the allowance from the others.
_IDLE_SECONDS = 60


def add_routes() -> None:
    """Routes go on the app itself, since trainers serve that object with their own uvicorn."""
    app, json_only = http_server.app, [Depends(http_server.validate_json_request)]
    app.add_api_route(
        "/v1/logprobs", logprobs, methods=["POST"], dependencies=json_only, **openapi.description()
    )
    app.add_api_route(
        "/v1/completions",
        openai.completions,
        methods=["POST"],
        dependencies=json_only,
        include_in_schema=False,
    )
    app.router.routes.insert(0, app.router.routes.pop())  # ahead of SGLang's, which it wraps


async def logprobs(request: Request) -> Response:
    """Score continuations after their contexts, or the assistant turns of conversations."""
    return await answer(request)


async def answer(request: Request, carried: str | None = None) -> Response:
    """The call is the request's body, unless it came `carried` in a field of `/generate`."""
    scorer = http_server.get_global_state().tokenizer_manager.ext_scorer
    size = len(carried) if carried else int(request.headers.get("content-length", MAX_BODY_BYTES))
    async with AsyncExitStack() as held:
        await held.enter_async_context(scorer.bodies.take(size))
        body = (
            await _read(request)
            if carried is None
            else bytearray(carried, "utf-8", "surrogatepass")
        )
        if len(body) > MAX_BODY_BYTES:
            return scorer.route.create_error_response(
                f"the request is larger than the limit of {MAX_BODY_BYTES} bytes",
                status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE.value,
            )
        try:
            reply = await _while_connected(scorer.answer(body, held, request), request)
        except TooLarge as error:
            return scorer.route.create_error_response(str(error), err_type=TooLarge.__name__)
        except ValueError as error:
            return scorer.route.create_error_response(str(error))
        return _Holding(json_pieces.response(reply), held.pop_all())


class _Holding(Response):
    """A reply that keeps its call's allowances until it is written."""

    def __init__(self, reply: Response, held: AsyncExitStack) -> None:
        super().__init__()
        self.reply, self.held = reply, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.held:
            await self.reply(scope, receive, send)


async def _read(request: Request) -> bytearray:
    """Up to the first chunk past the limit."""
    body, chunks = bytearray(), request.stream()
    try:
        while len(body) <= MAX_BODY_BYTES:
            if not (chunk := await asyncio.wait_for(anext(chunks), _IDLE_SECONDS)):
                break
            body += chunk
    except TimeoutError:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the body stopped coming") from None
    except ClientDisconnect:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "the client disconnected") from None
    return body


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
