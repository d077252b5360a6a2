"""A scoring call, from its body to its reply."""

import asyncio
import os
import zlib
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
from fastapi import Request

from sglang_ext.api import wire
from sglang_ext.api.calls import MAX_BODY_BYTES
from sglang_ext.api.scoring import decode
from sglang_ext.srt.compat.api import OpenAIServingCompletion, TemplateManager, TokenizerManager
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.scoring.allowance import Allowance
from sglang_ext.srt.managers.tokenizer.scoring.score_packs import Packer
from sglang_ext.srt.managers.tokenizer.scoring.score_prompts import Prompts
from sglang_ext.srt.managers.tokenizer.scoring.score_sender import Link, Sender
from sglang_ext.srt.managers.tokenizer.scoring.sequences import Sequences
from sglang_ext.tokenization import vocabulary

# Over all calls: how many are parsed and tokenized at once, and the bytes of their results.
_CALLS_IN_PREPARATION, _RESULT_BYTES = 2, 2**30


class Scorer:
    """Serves `POST /v1/logprobs` and `score`. A tokenizer manager holds it as `ext_scorer`."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.encoder = manager, ItemEncoder(manager, templates)
        self.route = OpenAIServingCompletion(manager, templates)
        self.link, self.packer = Link(manager), Packer()
        self.preparing = asyncio.Semaphore(_CALLS_IN_PREPARATION)
        self.bodies, self.results = Allowance(MAX_BODY_BYTES), Allowance(_RESULT_BYTES)

    async def score(self, body: object) -> dict[str, Any]:
        """The reply to a call. Its arrays are numpy's, unless it asks for base64."""
        async with AsyncExitStack() as held:
            return await self.answer(body, held, None)

    async def answer(
        self, body: object, held: AsyncExitStack, connection: Request | None
    ) -> dict[str, Any]:
        """The same, of a body or its JSON. The reply counts as in memory until `held` is closed."""
        async with self.preparing:
            prompts = await asyncio.to_thread(self._prepare, body)
        request = prompts.request
        await held.enter_async_context(self.results.take(8 * prompts.values + 32 * prompts.tokens))
        lora_path = self.route._resolve_lora_path(request.model or "", request.lora_path)
        sender = Sender(self.link, prompts, lora_path, connection)
        if scores := not request.tokenize_only:
            await self.packer.score(sender)
            if None in sender.results:
                await sender.score(await asyncio.to_thread(sender.parts))
        results, sequences = sender.results, prompts.expanded_sequences()
        if request.return_input_ids or not scores:
            results = await asyncio.to_thread(_with_ids, results, sequences)
        usage = {
            "prompt_tokens": len(sequences.ids),
            "cached_tokens": max(0, sender.cached_tokens),
            "scored_tokens": len(sequences.positions) if scores else 0,
        }
        if request.encoding == "base64":
            results = await asyncio.to_thread(list, map(wire.encode_arrays, results))
        reply = {"results": results, "usage": usage, "model": self._model()}
        if not scores:
            checksum = await asyncio.to_thread(vocabulary.checksum, self.manager.tokenizer)
            reply["vocabulary"] = {"size": prompts.vocab_size, "checksum": checksum}
        return reply

    def _prepare(self, body: object) -> Prompts:
        return Prompts.of(decode(body) if isinstance(body, bytearray) else body, self.encoder)

    def _model(self) -> dict[str, str | None]:
        """What a long run compares from call to call."""
        config, name = self.manager.model_config, self.manager.model_path
        template = getattr(self.manager.tokenizer, "chat_template", None)
        return {
            "name": os.path.realpath(name) if os.path.exists(name) else name,
            "revision": config.revision,
            "dtype": str(config.dtype).removeprefix("torch."),
            "quantization": config.quantization,
            "chat_template": template and f"{zlib.crc32(str(template).encode()):08x}",
        }


def _with_ids(results: list[Any], sequences: Sequences) -> list[dict[str, Any]]:
    ids = np.split(sequences.ids, sequences.bounds[1:-1])
    positions = np.split(sequences.positions.astype(np.int32), sequences.scored_bounds[1:-1])
    return [
        (result or {}) | {"input_ids": own, "positions": scored}
        for result, own, scored in zip(results, ids, positions, strict=True)
    ]
