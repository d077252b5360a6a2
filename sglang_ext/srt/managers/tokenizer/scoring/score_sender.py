"""One scoring call's requests, as a thin client of `logprob_arrays` on SGLang's own path."""

import asyncio
import sys
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from fastapi import HTTPException, Request

from sglang_ext.api import wire
from sglang_ext.srt.compat.api import GenerateReqInput, TokenizerManager, get_schedule
from sglang_ext.srt.managers.tokenizer.scoring.allowance import Allowance
from sglang_ext.srt.managers.tokenizer.scoring.hidden_states import Inbox
from sglang_ext.srt.managers.tokenizer.scoring.score_batches import Part, split_call
from sglang_ext.srt.managers.tokenizer.scoring.score_prompts import Prompt, Prompts

T = TypeVar("T")

# Per replica: enough to keep it busy, while other clients' requests get a turn in the queue.
_PARTS_IN_FLIGHT = 16
# Per replica, over all calls. A processed image can take tens of megabytes.
_IMAGE_ITEMS_IN_FLIGHT = 16


class Link:
    """The way to SGLang that all calls share."""

    def __init__(self, manager: TokenizerManager) -> None:
        self.manager = manager
        self.image_places = asyncio.Semaphore(_IMAGE_ITEMS_IN_FLIGHT * self.replicas)
        # SGLang turns away what does not fit its queue.
        self.queue_places = Allowance(get_schedule().max_queued_requests or sys.maxsize)

    @cached_property
    def inbox(self) -> Inbox:
        return Inbox()

    @property
    def replicas(self) -> int:
        return max(1, self.manager.elastic_worker_count)


class Sender:
    def __init__(
        self, link: Link, prompts: Prompts, lora_path: str | None, connection: Request | None
    ) -> None:
        self.link, self.prompts, self.connection = link, prompts, connection
        request = prompts.request
        self.replicas = link.replicas if request.routed_dp_rank is None else 1
        self.fields = {
            "return_logprob": True, "top_logprobs_num": request.top_k, "lora_path": lora_path,
            "cache_salt": request.cache_salt, "priority": request.priority,
            "routed_dp_rank": request.routed_dp_rank,
        }  # fmt: skip
        self.results: list[Any] = [None] * len(prompts)
        self.cached_tokens = 0

    def parts(self) -> list[Part]:
        """Of the items that have no result yet."""
        chunk = get_schedule().chunked_prefill_size or 0
        chunk = chunk if chunk > 0 else get_schedule().max_prefill_tokens
        left = [self.prompts[item] for item, result in enumerate(self.results) if result is None]
        return split_call(left, chunk, self.replicas, self.link.queue_places.size)

    async def score(self, parts: list[Part]) -> None:
        """Each item is a request of its own."""
        await in_order(self._score_part, parts, _PARTS_IN_FLIGHT * self.replicas)

    async def _score_part(self, part: Part, **fields: Any) -> None:
        mixed = []
        for prompt, meta in zip(part.prompts, await self.send(part, **fields), strict=True):
            if (arrays := arrays_of(meta))["weight_version"] is None:
                mixed.append(prompt)
                continue
            total = max(float(arrays["logprobs"].sum(dtype=np.float64)), wire.LOWEST)
            self.results[prompt.item] = arrays | {"sum_logprob": total}
            self.cached_tokens += meta["cached_tokens"]
        if mixed:
            # The weights changed in mid-item, so what it left in the prefix cache is of no use.
            await self._score_part(part._replace(prompts=mixed), cache_salt=uuid.uuid4().hex)

    async def send(self, part: Part, **fields: Any) -> list[dict[str, Any]]:
        """The `meta_info` of each prompt."""
        request = self.prompts.request
        if not request.return_hidden_states:
            return await self._metas(part, fields)
        inbox, widen = self.link.inbox, request.encoding == "json"
        with ExitStack() as held:
            boxes = [held.enter_context(inbox.mailbox()) for _ in part.prompts]
            prompts = [
                prompt._replace(origin=replace(prompt.origin, hidden_states=box))
                for prompt, box in zip(part.prompts, boxes, strict=True)
            ]
            metas = await self._metas(part._replace(prompts=prompts), fields)
            results = zip(boxes, map(arrays_of, metas), strict=True)
            await asyncio.gather(*(inbox.collect(*result, widen) for result in results))
        return metas

    async def _metas(self, part: Part, fields: dict[str, Any]) -> list[dict[str, Any]]:
        fields = self.fields | fields
        fields["sampling_params"] = {"max_new_tokens": 0, "temperature": 0, "custom_params": None}
        if part.replica is not None:
            fields["routed_dp_rank"] = part.replica
        send = self._send_images if part.prompts[0].image_fields else self._send
        async with self.link.queue_places.take(len(part.prompts)):
            metas = [reply["meta_info"] for reply in await send(part.prompts, fields)]
        for prompt, meta in zip(part.prompts, metas, strict=True):
            if "is_greedy" not in arrays_of(meta):
                raise HTTPException(503, f"items[{prompt.item}] was aborted before it was scored")
        return metas

    async def _send(self, prompts: list[Prompt], fields: dict[str, Any]) -> Any:
        batch = GenerateReqInput(
            input_ids=[prompt.input_ids.tolist() for prompt in prompts],
            logprob_start_len=[prompt.logprob_start_len for prompt in prompts],
            token_ids_logprob=[prompt.token_ids_logprob for prompt in prompts],
            **fields,
        )
        batch.ext_origin = [prompt.origin for prompt in prompts]
        return await self._reply(batch)

    async def _send_images(self, prompts: list[Prompt], fields: dict[str, Any]) -> Any:
        [prompt] = prompts
        single = GenerateReqInput(
            token_ids_logprob=prompt.token_ids_logprob, **prompt.image_fields or {}, **fields
        )
        single.ext_origin = prompt.origin
        try:
            async with self.link.image_places:
                return [await self._reply(single)]
        except HTTPException:
            raise
        except Exception as error:  # each processor has its own errors for a bad image
            raise ValueError(f"items[{prompt.item}]: {str(error)[:500]}") from error

    async def _reply(self, obj: GenerateReqInput) -> Any:
        async with aclosing(self.link.manager.generate_request(obj, self.connection)) as replies:
            [reply] = [reply async for reply in replies]
        return reply


def arrays_of(meta: dict[str, Any]) -> dict[str, Any]:
    return meta["logprob_arrays"]["prompt"]


async def in_order(work: Callable[[T], Awaitable[None]], jobs: Sequence[T], at_once: int) -> None:
    queue = iter(jobs)

    async def take_jobs() -> None:
        for job in queue:
            await work(job)

    workers = []
    try:
        for _ in range(min(len(jobs), at_once)):
            workers.append(asyncio.create_task(take_jobs()))
            await asyncio.sleep(0)  # lets other routes answer between jobs
        await asyncio.gather(*workers)
    finally:
        for worker in workers:  # SGLang aborts what a cancelled task has sent
            worker.cancel()
