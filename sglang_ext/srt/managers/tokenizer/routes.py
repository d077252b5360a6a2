"""Scoring over HTTP: our route, and the same call inside `/generate`, which routers pass on."""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Depends, Request, Response

from sglang_ext.calls import MAX_BODY_BYTES, TooLarge
from sglang_ext.srt.compat.api import http_server
from sglang_ext.srt.managers.tokenizer import json_pieces, openai, openapi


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
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            break
    return await answer(body, request)


async def answer(body: bytearray | str, request: Request) -> Response:
    scorer = http_server.get_global_state().tokenizer_manager.ext_scorer
    if len(body) > MAX_BODY_BYTES:
        return scorer.route.create_error_response(
            f"the request is larger than the limit of {MAX_BODY_BYTES} bytes",
            status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE.value,
        )
    try:
        reply = await _while_connected(scorer.score(_parsed(body), request), request)
    except TooLarge as error:
        return scorer.route.create_error_response(str(error), err_type=TooLarge.__name__)
    except ValueError as error:
        return scorer.route.create_error_response(str(error))
    return json_pieces.response(reply)


def _parsed(body: bytearray | str) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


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
