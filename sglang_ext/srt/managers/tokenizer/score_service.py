"""A scoring call, as a thin client of `logprob_arrays` on SGLang's own request path."""

import asyncio
import os
import sys
import uuid
import zlib
from contextlib import AsyncExitStack, aclosing
from typing import Any

import numpy as np
from fastapi import HTTPException, Request

from sglang_ext import wire
from sglang_ext.calls import MAX_BODY_BYTES
from sglang_ext.protocol import ScoreRequest, decode, parse_request
from sglang_ext.srt.compat.api import (
    GenerateReqInput,
    OpenAIServingCompletion,
    TemplateManager,
    TokenizerManager,
    get_schedule,
)
from sglang_ext.srt.managers.tokenizer.allowance import Allowance
from sglang_ext.srt.managers.tokenizer.score_batches import Part, split_call
from sglang_ext.srt.managers.tokenizer.score_inputs import Encoded, ItemEncoder
from sglang_ext.srt.managers.tokenizer.score_prompts import Prompt, Prompts

# Per replica: enough to keep it busy, while other clients' requests get a turn in the queue.
_PARTS_IN_FLIGHT = 16
# Per replica, over all calls. A processed image can take tens of megabytes.
_IMAGE_ITEMS_IN_FLIGHT = 16
# Over all calls: how many are parsed and tokenized at once, and the bytes of their results.
_CALLS_IN_PREPARATION, _RESULT_BYTES = 2, 2**30


class Scorer:
    """Serves `POST /v1/logprobs` and `score`. A tokenizer manager holds it as `ext_scorer`."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.encoder = manager, ItemEncoder(manager, templates)
        self.route = OpenAIServingCompletion(manager, templates)
        self.image_places = asyncio.Semaphore(_IMAGE_ITEMS_IN_FLIGHT * self._replicas)
        self.preparing = asyncio.Semaphore(_CALLS_IN_PREPARATION)
        self.bodies, self.results = Allowance(MAX_BODY_BYTES), Allowance(_RESULT_BYTES)
        # SGLang turns away what does not fit its queue.
        self.queue_places = Allowance(get_schedule().max_queued_requests or sys.maxsize)

    async def score(self, body: object) -> dict[str, Any]:
        """The reply to a call. Its arrays are numpy's, unless it asks for base64."""
        async with AsyncExitStack() as held:
            return await self.answer(body, held, None)

    async def answer(
        self, body: object, held: AsyncExitStack, connection: Request | None
    ) -> dict[str, Any]:
        """The same, of a body or its JSON. The reply counts as in memory until `held` is closed."""
        async with self.preparing:
            prompts, parts = await asyncio.to_thread(self._prepare, body)
        request = prompts.request
        await held.enter_async_context(self.results.take(8 * prompts.values + 32 * prompts.tokens))
        metas = await self._run(request, parts, connection) if parts else []
        results = [_result(meta) for meta in metas] or [{} for _ in request.items]
        if request.return_input_ids or request.tokenize_only:
            results = [a | _ids(b) for a, b in zip(results, prompts.encoded, strict=True)]
        usage = {
            "prompt_tokens": sum(len(item.ids) for item in prompts.encoded),
            "cached_tokens": sum(meta["cached_tokens"] for meta in metas),
            "scored_tokens": sum(len(item.positions) for item in prompts.encoded) if metas else 0,
        }
        if request.encoding == "base64":
            results = await asyncio.to_thread(list, map(wire.encode_arrays, results))
        return {"results": results, "usage": usage, "model": self._model()}

    def _prepare(self, body: object) -> tuple[Prompts, list[Part]]:
        request = parse_request(decode(body) if isinstance(body, bytearray) else body)
        prompts = Prompts(request, self.encoder)
        if request.tokenize_only:
            prompts.encode_only()
            return prompts, []
        chunk = get_schedule().chunked_prefill_size or 0
        chunk = chunk if chunk > 0 else get_schedule().max_prefill_tokens
        replicas = self._replicas if request.routed_dp_rank is None else 1
        return prompts, split_call(prompts.build(), chunk, replicas, self.queue_places.size)

    async def _run(
        self, request: ScoreRequest, parts: list[Part], connection: Request | None
    ) -> list[dict[str, Any]]:
        """Each item's `meta_info`."""
        metas: list[Any] = [None] * len(request.items)
        queue = iter(parts)

        async def send_part(part: Part, request: ScoreRequest) -> None:
            send = self._send_images if part.prompts[0].image_fields else self._send
            async with self.queue_places.take(len(part.prompts)):
                replies = await send(request, part, connection)
            for prompt, reply in zip(part.prompts, replies, strict=True):
                metas[prompt.item] = _checked(reply["meta_info"], prompt)
            if mixed := [
                p for p in part.prompts if _fields(metas[p.item])["weight_version"] is None
            ]:
                # The weights changed in mid-item, so what it left in the prefix cache is of no use.
                fresh = request.model_copy(update={"cache_salt": uuid.uuid4().hex})
                await send_part(part._replace(prompts=mixed), fresh)

        async def send_parts() -> None:
            for part in queue:
                await send_part(part, request)

        senders = []
        try:
            for _ in range(min(len(parts), _PARTS_IN_FLIGHT * self._replicas)):
                senders.append(asyncio.create_task(send_parts()))
                await asyncio.sleep(0)  # lets other routes answer between parts
            await asyncio.gather(*senders)
        finally:
            for sender in senders:  # SGLang aborts what a cancelled task has sent
                sender.cancel()
        return metas

    async def _send(self, request: ScoreRequest, part: Part, connection: Request | None) -> Any:
        prompts = part.prompts
        batch = GenerateReqInput(
            input_ids=[prompt.input_ids.tolist() for prompt in prompts],
            logprob_start_len=[prompt.logprob_start_len for prompt in prompts],
            token_ids_logprob=[prompt.token_ids_logprob for prompt in prompts],
            **self._shared_fields(request, part),
        )
        batch.ext_origin = [prompt.origin for prompt in prompts]
        return await self._reply(batch, connection)

    async def _send_images(
        self, request: ScoreRequest, part: Part, connection: Request | None
    ) -> Any:
        [prompt] = part.prompts
        single = GenerateReqInput(
            token_ids_logprob=prompt.token_ids_logprob,
            **prompt.image_fields or {},
            **self._shared_fields(request, part),
        )
        single.ext_origin = prompt.origin
        try:
            async with self.image_places:
                return [await self._reply(single, connection)]
        except HTTPException:
            raise
        except Exception as error:  # each processor has its own errors for a bad image
            raise ValueError(f"items[{prompt.item}]: {str(error)[:500]}") from error

    def _shared_fields(self, request: ScoreRequest, part: Part) -> dict[str, Any]:
        return {
            "sampling_params": {"max_new_tokens": 0, "temperature": 0, "custom_params": None},
            "return_logprob": True,
            "top_logprobs_num": request.top_k,
            "lora_path": self.route._resolve_lora_path(request.model or "", request.lora_path),
            "cache_salt": request.cache_salt,
            "priority": request.priority,
            "routed_dp_rank": request.routed_dp_rank if part.replica is None else part.replica,
        }

    async def _reply(self, obj: GenerateReqInput, connection: Request | None) -> Any:
        async with aclosing(self.manager.generate_request(obj, connection)) as replies:
            [reply] = [reply async for reply in replies]
        return reply

    @property
    def _replicas(self) -> int:
        return max(1, self.manager.elastic_worker_count)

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


def _fields(meta: dict[str, Any]) -> dict[str, Any]:
    return meta["logprob_arrays"]["prompt"]


def _checked(meta: dict[str, Any], prompt: Prompt) -> dict[str, Any]:
    if "is_greedy" not in _fields(meta):
        raise HTTPException(503, f"items[{prompt.item}] was aborted before it was scored")
    return meta


def _result(meta: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(meta)
    total = max(float(fields["logprobs"].sum(dtype=np.float64)), wire.LOWEST)
    return fields | {"sum_logprob": total}


def _ids(item: Encoded) -> dict[str, np.ndarray]:
    return {"input_ids": item.ids.astype(np.int32), "positions": item.positions.astype(np.int32)}
