"""`thinking_forced`: its count, and its place in OpenAI's and Anthropic's replies."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import orjson
from fastapi import Response
from fastapi.encoders import jsonable_encoder
from fastapi.responses import StreamingResponse

from sglang_ext.srt.compat.api import ReqState
from sglang_ext.srt.layers.thinking import State
from sglang_ext.srt.managers import metrics
from sglang_ext.srt.managers.tokenizer.req_state import received

_KEY = "thinking_forced"
_LAST_EVENT = re.compile(
    rb'^data: (?=.*("finish_reason": ?"|"response\.(in)?complete|"message_delta"))(\{.*)$', re.M
)

Closes = dict[int, int]  # by the index of a choice


def count(state: ReqState, known: int | None, new_tokens: Sequence[int]) -> None:
    """Replay the output here, so that the device reports nothing and the scheduler does no work."""
    held, asked = received(state), state.obj.ext_keys.message.budget
    if known is None:
        held.budget, begun = asked.rules().replay(held.budget or State(*asked.state), new_tokens)
        known = (held.forced or 0) + begun
    if known > (held.forced or 0):
        metrics.add("forced_closes_total", known - (held.forced or 0))
    held.forced = known


async def counted(replies: AsyncGenerator[Any, None], closes: Closes) -> AsyncIterator[Any]:
    """A response with built-in tools generates several times, and its counts add up."""
    before = dict(closes)
    async with aclosing(replies):
        async for reply in replies:
            for place, out in enumerate(reply if isinstance(reply, list) else [reply]):
                if _KEY in out["meta_info"]:
                    index = out.get("index", place)
                    closes[index] = before.get(index, 0) + out["meta_info"][_KEY]
            yield reply


def reported(reply: Any, closes: Closes | None) -> Any:
    """Return a route's reply, of any kind, with the counts of its request."""
    if closes is None:
        return reply
    if isinstance(reply, AsyncGenerator):
        return _events(reply, closes)
    if isinstance(reply, StreamingResponse):
        reply.body_iterator = _events(reply.body_iterator, closes)
    elif closes and isinstance(reply, Response):
        reply.body = orjson.dumps(_marked(orjson.loads(reply.body), closes))
        reply.headers["content-length"] = str(len(reply.body))
    elif closes:
        return _marked(jsonable_encoder(reply), closes)
    return reply


async def _events(chunks: Any, closes: Closes) -> AsyncIterator[str]:
    def marked(line: re.Match[bytes]) -> bytes:
        return b"data: " + orjson.dumps(_marked(orjson.loads(line[3]), closes))

    async with aclosing(chunks):
        async for chunk in chunks:
            data = chunk.encode() if isinstance(chunk, str) else chunk
            yield (_LAST_EVENT.sub(marked, data) if closes else data).decode()


def _marked(reply: dict[str, Any], closes: Closes) -> dict[str, Any]:
    for choice in reply.get("choices", ()):
        if choice.get("finish_reason") and choice["index"] in closes:
            choice[_KEY] = closes[choice["index"]]
    whole = reply.get("response", reply)
    if whole.get("object") == "response" or whole.get("type") in ("message", "message_delta"):
        whole[_KEY] = closes[0]
    return reply
