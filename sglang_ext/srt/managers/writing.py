"""Replies that are written in pieces, so that other routes answer in between."""

from collections.abc import Awaitable
from contextvars import ContextVar
from itertools import chain
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from sglang_ext import wire

# True within a `/generate` whose reply goes through `response`, and so may hold lazy lists.
in_pieces = ContextVar("in_pieces", default=False)


async def with_pieces(handler: Awaitable[Any]) -> Any:
    token = in_pieces.set(True)
    try:
        return await handler
    finally:
        in_pieces.reset(token)


def response(content: Any, status_code: int = 200) -> Response:
    """A reply of one piece goes at once. Starlette draws further pieces in a thread."""
    pieces = wire.json_pieces(content)
    first = next(pieces)
    if len(first) < wire.PIECE_BYTES:
        return Response(first, status_code, media_type="application/json")
    return StreamingResponse(chain([first], pieces), status_code, media_type="application/json")
