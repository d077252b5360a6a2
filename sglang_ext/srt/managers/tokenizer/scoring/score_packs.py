"""A large call's short items, sent as packs. Their results are views of the packs' arrays."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.srt.managers.io_struct import PackLimits, ScoredItem
from sglang_ext.srt.managers.tokenizer.req_state import Origin
from sglang_ext.srt.managers.tokenizer.scoring import packs
from sglang_ext.srt.managers.tokenizer.scoring.allowance import Allowance
from sglang_ext.srt.managers.tokenizer.scoring.packs import LONG_ROOT, Pack
from sglang_ext.srt.managers.tokenizer.scoring.score_batches import Part
from sglang_ext.srt.managers.tokenizer.scoring.score_prompts import Prompt, Prompts
from sglang_ext.srt.managers.tokenizer.scoring.score_sender import Sender, arrays_of, in_order
from sglang_ext.srt.managers.tokenizer.scoring.sequences import Sequences, bounds_of

# Per replica and over all calls: one batch that runs, one that is launched, and two on their way.
_BATCHES_IN_FLIGHT = 4
_PACKS_IN_FLIGHT = 32
_ONE_TOKEN = Sequences.of([np.zeros(2)], [np.ones(1, np.int64)])


class Packer:
    """What all calls know of the schedulers."""

    def __init__(self) -> None:
        self.limits: PackLimits | None = None

    async def score(self, sender: Sender) -> None:
        """Items that it leaves without a result are for requests of their own."""
        if len(sender.prompts) < packs.MIN_ITEMS or not (kinds := sender.prompts.packable()):
            return
        if not (limits := self.limits or await self._ask(sender)).tokens:
            return
        planned = await asyncio.to_thread(_plan, sender.prompts, kinds, limits)
        roots: dict[Hashable, _Root] = defaultdict(_Root)
        jobs = list(enumerate(planned))
        await in_order(
            partial(self._score, sender, roots), jobs, _PACKS_IN_FLIGHT * sender.replicas
        )

    async def _ask(self, sender: Sender) -> PackLimits:
        """A pack's result has the limits, and any scheduler can run a pack of one token."""
        first = np.zeros(1, np.int64)
        ids, item = Pack(first, first, 0, 0).request(_ONE_TOKEN, None)
        meta = await _send(sender, 0, ids, item, None)
        limits = PackLimits(*arrays_of(meta)["limits"])
        if self.limits is None:
            self.limits = limits
            self.tokens = Allowance(_BATCHES_IN_FLIGHT * limits.batch_tokens * sender.link.replicas)
        return self.limits

    async def _score(
        self, sender: Sender, roots: dict[Hashable, "_Root"], job: tuple[int, Pack]
    ) -> None:
        (turn, pack), sequences, replica = job, sender.prompts.sequences, None
        first = int(pack.items[0])
        if not (self.limits and self.limits.tokens):
            return
        if self.limits.has_cache and pack.common >= LONG_ROOT:
            replica = turn % sender.replicas if sender.replicas > 1 else None
            ids = sequences[first][0][: pack.common]
            key = replica, ids[: len(ids) // LONG_ROOT * LONG_ROOT].tobytes()
            await roots[key].cache(sender, first, ids, replica)
        fed = int(sequences.fed[pack.items].sum())
        async with self.tokens.take(fed - int(pack.shared.sum()) - pack.common):
            ids, item = pack.request(sequences, sender.prompts.own_candidates(pack.items))
            meta = await _send(sender, first, ids, item, replica)
        arrays = dict(arrays_of(meta))
        self.limits = PackLimits(*arrays.pop("limits"))
        if arrays.pop("packed"):
            sender.cached_tokens += fed - len(ids) + meta["cached_tokens"]
            _unpack(arrays, pack.items, sequences, sender.results)


class _Root:
    """A beginning of several packs. A request of its own puts it in the prefix cache, once."""

    def __init__(self) -> None:
        self.lock, self.is_cached = asyncio.Lock(), False

    async def cache(self, sender: Sender, item: int, ids: np.ndarray, replica: int | None) -> None:
        async with self.lock:
            if not self.is_cached:
                meta = await _send(sender, item, ids, ScoredItem(0, len(ids)), replica)
                sender.cached_tokens -= len(ids) - meta["cached_tokens"]
                self.is_cached = True


def _plan(prompts: Prompts, kinds: list[np.ndarray], limits: PackLimits) -> list[Pack]:
    return [pack for items in kinds for pack in packs.plan(prompts.sequences, items, limits)]


async def _send(
    sender: Sender, first: int, ids: np.ndarray, item: ScoredItem, replica: int | None
) -> dict[str, Any]:
    prompts = sender.prompts
    start = int(np.frombuffer(item.positions, np.int32)[0]) if item.positions else len(ids)
    candidates = [] if item.candidate_ids else prompts.shared_candidates
    prompt = Prompt(first, ids, start - 1, candidates, Origin(params=prompts.params, item=item))
    [meta] = await sender.send(Part([prompt], replica))
    return meta


def _unpack(
    arrays: dict[str, Any], items: np.ndarray, sequences: Sequences, results: list[Any]
) -> None:
    bounds = bounds_of(np.diff(sequences.scored_bounds)[items])
    totals = np.add.reduceat(arrays["logprobs"], bounds[:-1], dtype=np.float64)
    greedy, version = arrays.pop("is_greedy"), arrays.pop("weight_version")
    spans = list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
    columns = {name: map(array.__getitem__, spans) for name, array in arrays.items()} | {
        "is_greedy": np.logical_and.reduceat(greedy, bounds[:-1]).tolist(),
        "weight_version": repeat(version),
        "sum_logprob": totals.clip(wire.LOWEST).tolist(),
    }
    rows = zip(items.tolist(), zip(*columns.values(), strict=False), strict=True)
    for item, values in rows:
        results[item] = dict(zip(columns, values))  # noqa: B905  (a keyword doubles its time)
    # Attention weighs a neighbour's values by 0, which lets an overflow in them through.
    for item in items[np.isnan(totals)].tolist():
        results[item] = None
