"""A scoring call, as a thin client of `logprob_arrays` on SGLang's own request path."""

import asyncio
from contextlib import aclosing
from typing import Any

import numpy as np
from fastapi import HTTPException, Request

from sglang_ext import wire
from sglang_ext.params import Params, check_ids
from sglang_ext.protocol import MAX_TOKENS, MAX_VALUES, Item, ScoreRequest, parse_request
from sglang_ext.srt.compat.api import (
    GenerateReqInput,
    OpenAIServingCompletion,
    TemplateManager,
    TokenizerManager,
    get_schedule,
    held_back,
)
from sglang_ext.srt.managers.io_struct import ScoredItem
from sglang_ext.srt.managers.tokenizer.req_state import Origin
from sglang_ext.srt.managers.tokenizer.score_batches import Part, Prompt, split_call
from sglang_ext.srt.managers.tokenizer.score_inputs import ItemEncoder

# Per replica: enough to keep it busy, while other clients' requests get a turn in the queue.
_PARTS_IN_FLIGHT = 16


class Scorer:
    """Serves `POST /v1/logprobs` and `score`. A tokenizer manager holds it as `ext_scorer`."""

    def __init__(self, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.manager, self.encoder = manager, ItemEncoder(manager, templates)
        self.route = OpenAIServingCompletion(manager, templates)

    async def score(self, body: object, connection: Request | None = None) -> dict[str, Any]:
        """The reply to a call. Its arrays are numpy's, unless it asks for base64."""
        request, parts = await asyncio.to_thread(self._prepare, body)
        metas: list[Any] = [None] * len(request.items)
        queue = iter(parts)

        async def send_parts() -> None:
            for part in queue:
                replies = await self._submit(request, part, connection)
                for prompt, meta in zip(part.prompts, replies, strict=True):
                    metas[prompt.item] = _checked(meta, prompt.item)

        senders = []
        try:
            for _ in range(min(len(parts), _PARTS_IN_FLIGHT * self._replicas)):
                senders.append(asyncio.create_task(send_parts()))
                await asyncio.sleep(0)  # lets other routes answer between parts
            await asyncio.gather(*senders)
        finally:
            for sender in senders:  # SGLang aborts what a cancelled task has sent
                sender.cancel()
        results = [_result(meta) for meta in metas]
        usage = {
            "prompt_tokens": sum(meta["prompt_tokens"] + 1 for meta in metas),
            "cached_tokens": sum(meta["cached_tokens"] for meta in metas),
            "scored_tokens": sum(len(result["token_ids"]) for result in results),
        }
        if request.encoding == "base64":
            results = await asyncio.to_thread(list, map(wire.encode_arrays, results))
        return {"results": results, "usage": usage}

    async def _submit(
        self, request: ScoreRequest, part: Part, connection: Request | None
    ) -> list[dict[str, Any]]:
        prompts = part.prompts
        batch = GenerateReqInput(
            input_ids=[prompt.input_ids.tolist() for prompt in prompts],
            logprob_start_len=[prompt.logprob_start_len for prompt in prompts],
            token_ids_logprob=[prompt.token_ids_logprob for prompt in prompts],
            sampling_params={"max_new_tokens": 0, "temperature": 0, "custom_params": None},
            return_logprob=True,
            top_logprobs_num=request.top_k,
            lora_path=self.route._resolve_lora_path(request.model or "", request.lora_path),
            cache_salt=request.cache_salt,
            priority=request.priority,
            routed_dp_rank=request.routed_dp_rank if part.replica is None else part.replica,
        )
        batch.ext_origin = [prompt.origin for prompt in prompts]
        async with aclosing(self.manager.generate_request(batch, connection)) as replies:
            [outputs] = [reply async for reply in replies]
        return [output["meta_info"] for output in outputs]

    def _prepare(self, body: object) -> tuple[ScoreRequest, list[Part]]:
        """Check the whole call, before any of it is scheduled."""
        request, vocab_size = parse_request(body), self.manager.model_config.vocab_size
        if not self.manager.is_generation:
            raise ValueError(
                "scoring needs a language model, and this server has an embedding model"
            )
        if request.top_k > vocab_size:
            raise ValueError(f"top_k: must not exceed the vocabulary's size, {vocab_size}")
        _check_candidates(request.candidate_ids, vocab_size, "candidate_ids")
        params = Params.model_construct(
            logprob_arrays=True, prompt_temperature=request.temperature,
            return_entropy=request.return_entropy, return_ranks=request.return_ranks,
            guidance_scale=request.guidance_scale,
        )  # fmt: skip
        prompts, tokens, values = [], 0, 0
        for index, item in enumerate(request.items):
            prompts.append(prompt := self._prompt(item, request, params, index))
            tokens += len(prompt.input_ids) + 1
            candidates = len(prompt.token_ids_logprob)
            candidates += 0 if item.candidate_ids is None else item.candidate_ids.shape[1]
            scored = len(prompt.input_ids) - prompt.logprob_start_len
            values += scored * (request.top_k + candidates)
            _check_size(tokens, values, index)
        chunk = get_schedule().chunked_prefill_size or 0
        chunk = chunk if chunk > 0 else get_schedule().max_prefill_tokens
        replicas = self._replicas if request.routed_dp_rank is None else 1
        return request, split_call(prompts, chunk, replicas)

    @property
    def _replicas(self) -> int:
        return max(1, self.manager.elastic_worker_count)

    def _prompt(self, item: Item, request: ScoreRequest, params: Params, index: int) -> Prompt:
        name = f"items[{index}]"
        try:
            context, continuation = self.encoder.encode(item, request)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        if not len(continuation):
            raise ValueError(f"{name}.continuation: is empty, and needs at least 1 token")
        vocab_size = self.manager.model_config.vocab_size
        check_ids(context, vocab_size, f"{name}.context")
        check_ids(continuation, vocab_size, f"{name}.continuation")
        self._check_length(len(context) + len(continuation), name)

        if request.guidance_scale != 1:
            negative = self._negative(item, request, context, f"{name}.negative_context")
            self._check_length(len(negative) + len(continuation), f"{name}.negative_context")
            params = params.model_copy(update={"negative_prompt_ids": negative.tolist()})
        each = None
        shared = [] if request.candidate_ids is None else request.candidate_ids.tolist()
        if item.candidate_ids is not None:
            _check_candidates(item.candidate_ids, vocab_size, f"{name}.candidate_ids")
            if len(item.candidate_ids) != len(continuation):
                raise ValueError(
                    f"{name}.candidate_ids: has {len(item.candidate_ids)} lists, for a "
                    f"continuation of {len(continuation)} tokens"
                )
            shared, each = [], item.candidate_ids.astype(np.int32).tobytes()
        return Prompt(
            item=index,
            input_ids=np.concatenate([context, continuation[:-1]]),
            logprob_start_len=len(context) - 1,
            token_ids_logprob=shared,
            origin=Origin(params=params, item=ScoredItem(int(continuation[-1]), each)),
        )

    def _negative(
        self, item: Item, request: ScoreRequest, context: np.ndarray, name: str
    ) -> np.ndarray:
        if item.negative_context is None:
            return context[-1:]
        try:
            negative = self.encoder.context(item.negative_context, request)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        check_ids(negative, self.manager.model_config.vocab_size, name)
        return negative

    def _check_length(self, length: int, name: str) -> None:
        window, admitted = self.manager.model_config.context_len, self.manager.max_req_input_len
        limit, reason = window + 1, f"the context window of {window}, plus one"
        if admitted is not None and admitted + held_back(self.manager) < window:
            limit, reason = admitted, "what the KV pool holds; see --max-total-tokens"
        if length > limit:
            raise ValueError(f"{name}: has {length} tokens, and the limit is {limit} ({reason})")


def _check_size(tokens: int, values: int, index: int) -> None:
    for count, limit, what in (
        (tokens, MAX_TOKENS, "tokens"),
        (values, MAX_VALUES, "values (scored tokens x (top_k + candidates))"),
    ):
        if count > limit:
            raise ValueError(f"items[{index}]: takes the call past its limit of {limit} {what}")


def _check_candidates(ids: np.ndarray | None, vocab_size: int, name: str) -> None:
    if ids is not None:
        if not 1 <= ids.shape[-1] <= vocab_size:
            raise ValueError(f"{name}: a list must hold 1 to {vocab_size} ids")
        check_ids(ids, vocab_size, name)


def _checked(meta: dict[str, Any], index: int) -> dict[str, Any]:
    if "is_greedy" not in meta["logprob_arrays"]["prompt"]:
        raise HTTPException(503, f"items[{index}] was aborted before it was scored")
    return meta


def _result(meta: dict[str, Any]) -> dict[str, Any]:
    fields = meta["logprob_arrays"]["prompt"]
    total = max(float(fields["logprobs"].sum(dtype=np.float64)), wire.LOWEST)
    return fields | {"sum_logprob": total, "weight_version": meta["weight_version"]}
