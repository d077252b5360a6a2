"""Step 3: a call's requests go SGLang's own way, and their results come back typed."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Hashable
from contextlib import AsyncExitStack, aclosing
from functools import cached_property
from typing import Any

import fastapi
import numpy as np

from sglang_ext.api.errors import Code, ItemError
from sglang_ext.api.limits import MAX_PIXELS
from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import GenerateReqInput, TemplateManager, TokenizerManager
from sglang_ext.srt.managers.io_struct import PACK_LIMITS_KEY, PackLimits, PromptResult
from sglang_ext.srt.managers.tokenizer.req_state import ScoredPrompt
from sglang_ext.srt.managers.tokenizer.scoring import images, priming, write
from sglang_ext.srt.managers.tokenizer.scoring.call import Call
from sglang_ext.srt.managers.tokenizer.scoring.hidden_states import Inbox
from sglang_ext.srt.managers.tokenizer.scoring.packs import Pack
from sglang_ext.srt.managers.tokenizer.scoring.plan import Request, chunk_tokens, queue_size
from sglang_ext.srt.managers.tokenizer.scoring.prompts import PromptBuilder
from sglang_ext.srt.managers.tokenizer.scoring.semaphore import WeightedSemaphore

Connection = fastapi.Request | None

# For each call and replica: enough to keep it busy, while other clients get a turn in its queue.
_BATCHES_IN_FLIGHT, _PACKS_IN_FLIGHT = 16, 32
# For each replica, over all calls: a chunk that runs, one that is launched, and two on their way.
_PACKED_CHUNKS_IN_FLIGHT = 4
# For each replica, over all calls. A processed image can take tens of megabytes.
_IMAGE_ITEMS_IN_FLIGHT = 16
# All of these override the server's `--preferred-sampling-params`.
_SAMPLING = {"max_new_tokens": 0, "temperature": 0, "custom_params": None, "beam_width": None}


class Dispatcher:
    """The way to SGLang that all calls share, and the bounds on what is under way."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.route = api.OpenAIServingCompletion(manager, templates)
        self.manager, self.queue_places = manager, WeightedSemaphore(queue_size())
        self.image_places = asyncio.Semaphore(_IMAGE_ITEMS_IN_FLIGHT * self.replicas)
        self.pixels = WeightedSemaphore(MAX_PIXELS * self.replicas)
        chunks = _PACKED_CHUNKS_IN_FLIGHT * self.replicas
        self.packed_tokens = WeightedSemaphore(chunks * chunk_tokens())
        self.limits: PackLimits | None = None
        self.states = WeightedSemaphore(0)  # so that no primed state is evicted before its use

    @property
    def replicas(self) -> int:
        return max(1, self.manager.elastic_worker_count)

    @cached_property
    def inbox(self) -> Inbox:
        return Inbox()

    async def pack_limits(self) -> PackLimits:
        if self.limits is None:
            # Cancelled, the question would leave its answer for SGLang's next one.
            states = await asyncio.shield(self.manager.get_internal_state())
            self.limits = min(PackLimits(*state.get(PACK_LIMITS_KEY, ())) for state in states)
            self.states = WeightedSemaphore(self.limits.states // 2 * self.replicas)
        return self.limits

    async def generate(self, obj: GenerateReqInput, connection: Connection) -> int:
        """Wait for a request's end, and return how many of its tokens were cached."""
        async with aclosing(self.manager.generate_request(obj, connection)) as stream:
            [replies] = [reply async for reply in stream]
        each = [replies] if obj.is_single else replies
        return sum(reply["meta_info"].get("cached_tokens", 0) for reply in each)  # none if aborted


class Sender:
    """Sends one call's requests, and stores each valid result on the call."""

    def __init__(self, dispatcher: Dispatcher, call: Call, connection: Connection) -> None:
        self.dispatcher, self.call, self.connection = dispatcher, call, connection
        self.prompts = PromptBuilder(call, dispatcher.manager.ext_encoder)
        self.fields = call.options.model_dump(include={"cache_salt", "priority", "routed_dp_rank"})
        adapter = call.options.model or "", call.options.lora_path
        self.fields["lora_path"] = dispatcher.route._resolve_lora_path(*adapter)
        self.replicas = dispatcher.replicas if call.options.routed_dp_rank is None else 1
        self.priming: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.primed: set[Hashable] = set()
        self.may_pack = True

    async def send(self, requests: list[Request]) -> None:
        """An item is left without a result if its pack failed, or if the weights changed."""
        most = _PACKS_IN_FLIGHT if any(x.pack for x in requests) else _BATCHES_IN_FLIGHT
        places = asyncio.Semaphore(most * self.replicas)
        try:
            async with asyncio.TaskGroup() as tasks:  # SGLang aborts what a cancelled task sent
                for request in requests:
                    await places.acquire()
                    task = tasks.create_task(self._score(request))
                    task.add_done_callback(lambda _: places.release())
                    await asyncio.sleep(0)  # lets other routes answer in between
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        # What such an item left in the prefix cache is of no use when it is sent again.
        self.fields["cache_salt"] = uuid.uuid4().hex

    async def _score(self, request: Request) -> None:
        has_images = request.items[0] in self.call.images
        refusals = Exception if has_images else ValueError  # each image processor has its own
        try:
            if request.pack:
                return await self._score_pack(request, request.pack)
            prompts = [self.prompts.of_item(index) for index in request.items]
            taken = priming.weight(request.items, request.prefixes) if request.prefixes else 0
            async with self.dispatcher.states.take(taken):
                await self._prime(request)
                results = await self._run(prompts, request)
            for index, result in zip(request.items, results, strict=True):
                if result.weight_version is not None:
                    write.store(self.call, [index], result)
        except fastapi.HTTPException:
            raise
        except refusals as error:
            await self._blame(request, error, Code.BAD_IMAGE if has_images else Code.TOO_LARGE)

    async def _prime(self, request: Request) -> None:
        """Have the request's prefixes in the cache. Another request may be sending some already."""
        for level in request.prefixes:
            async with AsyncExitStack() as held:
                for key in sorted(level):
                    await held.enter_async_context(self.priming[request.replica, key])
                if new := [
                    x for key, x in level.items() if (request.replica, key) not in self.primed
                ]:
                    await self._run(list(map(self.prompts.of_prefix, new)), request)
                    self.primed.update((request.replica, key) for key in level)
                    self.call.cached_tokens -= sum(map(len, new))

    async def _score_pack(self, request: Request, pack: Pack) -> None:
        await self._prime(request)
        saved = int(pack.shared.sum())
        own = int(self.call.sequences.fed[pack.items].sum()) - saved - pack.common
        async with self.dispatcher.packed_tokens.take(own):
            if not self.may_pack:
                return
            [result] = await self._run([self.prompts.of_pack(pack)], request)
        if result.packed:
            self.call.cached_tokens += saved
            write.store(self.call, request.items, result)
        else:
            self.may_pack, self.dispatcher.limits = False, None

    async def _blame(self, request: Request, error: Exception, code: Code) -> None:
        """Find the item that SGLang refused. If it refuses one token too, the call is at fault."""
        await self._run([self.prompts.of_prefix(np.zeros(1, np.int32))], request)
        if len(request.items) > 1:
            for index in request.items:
                await self._score(Request([index], request.replica))
        else:
            error = error if isinstance(error, ItemError) else ItemError(str(error)[:500], code)
            self.call.fail(request.items[0], error)

    async def _run(self, prompts: list[ScoredPrompt], request: Request) -> list[PromptResult]:
        dispatcher, options = self.dispatcher, self.call.options
        fields = self.fields | {"return_logprob": True, "sampling_params": dict(_SAMPLING)}
        if request.replica is not None:
            fields["routed_dp_rank"] = request.replica
        if api.get_disagg().disaggregation_mode == "prefill":  # no decode server takes these over
            fields |= {
                "bootstrap_host": api.FAKE_BOOTSTRAP_HOST,
                "bootstrap_room": uuid.uuid4().int >> 66,
            }
        awaited = [dispatcher.inbox.expect(x) for x in prompts if options.return_hidden_states]
        async with dispatcher.queue_places.take(len(prompts)):
            cached = await self._generate(prompts, fields)
        self.call.cached_tokens += cached
        results = [prompt.result for prompt in prompts if prompt.result]
        if len(results) < len(prompts):
            raise fastapi.HTTPException(503, f"items[{request.items[0]}] was aborted")
        widen = options.encoding == "json"
        await asyncio.gather(*map(Inbox.collect, awaited, results, [widen] * len(results)))
        return results

    async def _generate(self, prompts: list[ScoredPrompt], fields: dict[str, Any]) -> int:
        if image_fields := prompts[0].image_fields:
            async with self.dispatcher.image_places:
                files, pixels = await asyncio.to_thread(images.fetched, image_fields["image_data"])
                async with self.dispatcher.pixels.take(pixels):
                    turned = map(images.upright, image_fields["image_data"], files)
                    fields |= image_fields | {"image_data": await asyncio.to_thread(list, turned)}
                    single = GenerateReqInput(**fields)
                    [single.ext_prompt] = prompts
                    return await self.dispatcher.generate(single, self.connection)
        batch = GenerateReqInput(input_ids=[prompt.ids.tolist() for prompt in prompts], **fields)
        batch.ext_prompt = prompts
        return await self.dispatcher.generate(batch, self.connection)
