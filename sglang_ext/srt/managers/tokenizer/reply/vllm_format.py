"""vLLM's `prompt_logprobs`, on the completions and chat routes."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any

import numpy as np
import orjson
from fastapi import Response
from fastapi.encoders import jsonable_encoder

from sglang_ext.srt.compat.api import GenerateReqInput
from sglang_ext.srt.managers.tokenizer.json_pieces import LazyList, response, row_slices
from sglang_ext.srt.managers.tokenizer.req_state import VllmPrompts
from sglang_ext.srt.managers.tokenizer.spelling import spelling_of

KEY = "prompt_logprobs"
# What vLLM writes for minus infinity.
_NEVER = -9999.0


def ask(obj: GenerateReqInput, top_k: object, vocab_size: int) -> None:
    """Have the prompt scored, beside whatever the route has asked for."""
    if type(top_k) is not int or not -1 <= top_k <= vocab_size:
        raise ValueError(f"{KEY} must be an integer from 0 to {vocab_size}, or -1 for all tokens")
    if obj.stream and top_k:
        raise ValueError(f"{KEY} cannot be combined with stream")
    if obj.stream:
        obj.ext_route.vllm = None
    else:
        obj.ext_route.vllm.top_k = vocab_size if top_k == -1 else top_k
        obj.top_logprobs_num = obj.top_logprobs_num if obj.return_logprob else 0
        obj.return_logprob, obj.logprob_start_len = True, 0


async def in_order(
    replies: AsyncGenerator[Any, None], prompts: VllmPrompts
) -> AsyncGenerator[Any, None]:
    """Note which request became which choice."""
    async with aclosing(replies):
        async for reply in replies:
            outs = reply if isinstance(reply, list) else [reply]
            prompts.choices = [prompts.arrays.get(out["meta_info"]["id"]) for out in outs]
            yield reply


def reported(reply: Any, prompts: VllmPrompts, tokenizer: Any) -> Any:
    """Return the route's reply with the prompts' scores, unless it is an error."""
    if not prompts.choices or getattr(reply, "status_code", 200) != 200:
        return reply
    text = (lambda _: None) if tokenizer is None else spelling_of(tokenizer).text
    body = orjson.loads(reply.body) if isinstance(reply, Response) else jsonable_encoder(reply)
    tables = [arrays and _Positions(arrays, prompts.top_k, text) for arrays in prompts.choices]
    if body["object"] == "chat.completion":
        body[KEY] = tables[0]
    else:
        for choice, table in zip(body["choices"], tables, strict=True):
            choice[KEY] = table
    return response(body)


class _Positions(LazyList):
    """Null, and then an object for each further token: its own entry first, then the top k."""

    def __init__(
        self, arrays: dict[str, np.ndarray], top_k: int, text: Callable[[int], str | None]
    ) -> None:
        self.text, self.ranks = text, list(range(1, top_k + 1))
        shape = len(arrays["token_ids"]), top_k
        self.ids = np.column_stack([arrays["token_ids"], arrays["top_ids"].reshape(shape)])
        logprobs = np.column_stack([arrays["logprobs"], arrays["top_logprobs"].reshape(shape)])
        self.logprobs = np.where(logprobs == -np.inf, _NEVER, logprobs)
        # A token among the top k takes its rank from there. One that ties with the last follows.
        self.own_ranks = np.maximum(arrays["ranks"], top_k + 1)

    def slices(self) -> Iterator[list[Any]]:
        yield [None]
        for rows in row_slices(self.ids):
            columns = self.ids[rows], self.logprobs[rows], self.own_ranks[rows]
            yield list(map(self._position, *(column.tolist() for column in columns)))

    def _position(self, ids: list[int], logprobs: list[float], own_rank: int) -> dict[int, Any]:
        return {
            token: {"logprob": logprob, "rank": rank, "decoded_token": self.text(token)}
            for token, logprob, rank in zip(ids, logprobs, [own_rank, *self.ranks], strict=True)
        }
