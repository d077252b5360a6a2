"""A scoring call, from its body to its reply."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from fastapi import Request

from sglang_ext.api.limits import MAX_BODY_BYTES
from sglang_ext.srt.compat.api import TemplateManager, TokenizerManager, get_serving
from sglang_ext.srt.managers import metrics
from sglang_ext.srt.managers.io_struct import PackLimits
from sglang_ext.srt.managers.tokenizer.scoring import write
from sglang_ext.srt.managers.tokenizer.scoring.plan import plan
from sglang_ext.srt.managers.tokenizer.scoring.read import read
from sglang_ext.srt.managers.tokenizer.scoring.semaphore import Lanes
from sglang_ext.srt.managers.tokenizer.scoring.send import Dispatcher, Sender

# Over all calls: how many small ones are parsed and tokenized at once, and the bytes of results.
_READERS, _LARGE_BODY, _RESULT_BYTES = 2, 2**22, 2**30


class ScoringService:
    """Serves `POST /v1/logprobs` and `score`. A tokenizer manager holds it as `ext_scorer`."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.dispatcher = manager, Dispatcher(manager, templates)
        # Large calls and small ones wait apart, so that none waits for one many times its size.
        self.readers = ThreadPoolExecutor(_READERS), ThreadPoolExecutor(1)
        self.body_bytes, self.result_bytes = Lanes(MAX_BODY_BYTES), Lanes(_RESULT_BYTES)

    async def score(self, body: object) -> dict[str, Any]:
        async with AsyncExitStack() as held:
            return await self.answer(body, held, None)

    async def answer(
        self, body: object, held: AsyncExitStack, connection: Request | None, as_json: bool = True
    ) -> dict[str, Any]:
        """Return the reply to a call. It counts as in memory until `held` is closed."""
        readers = self.readers[isinstance(body, bytearray) and len(body) > _LARGE_BODY]
        with metrics.waiting():
            call = await asyncio.wrap_future(readers.submit(read, body, self.manager.ext_encoder))
            await held.enter_async_context(self.result_bytes.take(call.reply_bytes))
        options, limits = call.options, PackLimits()
        sender = Sender(self.dispatcher, call, connection)
        if not options.tokenize_only:
            if len(call.results) > 1:
                limits = await self.dispatcher.pack_limits()
            while None in call.results:
                await sender.send(await asyncio.to_thread(plan, call, limits, sender.replicas))
                limits = PackLimits()  # an item that must come again comes alone
        reply = await asyncio.to_thread(write.reply, call, self.manager, as_json)
        return reply | {"server": await self._server()} if options.return_server_info else reply

    async def _server(self) -> dict[str, Any]:
        """Return what our clients need to know, since a router hides SGLang's own routes."""
        states = await asyncio.shield(self.manager.get_internal_state())
        return {
            "context_len": self.manager.model_config.context_len,
            "model_path": self.manager.model_path,
            "served_model_name": self.manager.served_model_name,
            "tokenizer_path": get_serving().tokenizer_path,
            "features": states[0].get("sglang_ext", {}),
        }
