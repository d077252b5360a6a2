"""What the hooks of one scheduler process share: its features, and the forward pass under way.

The head and the sampler do not know their requests, so they find them in `Step.current`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.compat.api import Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.device import to_host
from sglang_ext.srt.layers.thinking import BudgetTable
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities
from sglang_ext.srt.managers.scheduler.guidance.mixing import Mix, Negatives
from sglang_ext.srt.managers.scheduler.guidance.scheduling import PairScheduler
from sglang_ext.srt.managers.scheduler.logprobs.output_logprobs import OutputLogprobs
from sglang_ext.srt.managers.scheduler.logprobs.prompt_logprobs import PromptLogprobs
from sglang_ext.srt.managers.scheduler.remasking.algorithm import Remasking
from sglang_ext.srt.managers.scheduler.remasking.loop import Denoiser
from sglang_ext.srt.managers.scheduler.req_state import Result, Store, prompt_rows
from sglang_ext.srt.managers.scheduler.scoring.admission import Fairness, SharedPrefixes
from sglang_ext.srt.managers.scheduler.scoring.packing import Packing
from sglang_ext.srt.managers.scheduler.scoring.packs import PackedBatch
from sglang_ext.srt.managers.scheduler.scoring.weights import Weights
from sglang_ext.srt.managers.scheduler.thinking import Budgets


class Plan(NamedTuple):
    """Each feature's part in a batch, or None if no request uses it. Decoding reuses a plan."""

    packs: PackedBatch | None = None
    prompts: PromptLogprobs | None = None
    negatives: Negatives | None = None
    mix: Mix | None = None
    budgets: Budgets | None = None
    outputs: OutputLogprobs | None = None

    def stores(self) -> list[Store]:
        """Return what stores each of a step's logprob results, in the order of computing."""
        return [store for part in (self.prompts, self.outputs) if part for store in part.stores()]


@dataclass
class Step:
    """One forward pass, from the scheduler's launch to its result."""

    plan: Plan
    deterministic: bool
    sglang_logprobs: bool  # whether SGLang computes the output logprobs of some request
    pipelined: bool  # its results are copied to the host once they have come round the stages
    results: list[Result] = field(default_factory=list)  # until then
    # What hands results to their requests, once the copies to the host are complete.
    deliveries: list[Callable[[], None]] = field(default_factory=list)
    prompts_scored: bool = False  # a draft model's head may run after the target's
    input_ids: Tensor = field(init=False)  # set on the way to the sampler

    current: ClassVar["Step | None"] = None

    def add(self, results: list[Result]) -> None:
        for result in results:
            if self.pipelined:
                self.results.append(result)
            else:
                self.copy(result)

    def copy(self, result: Result) -> None:
        copies = {name: to_host(tensor) for name, tensor in result.tensors.items()}
        self.deliveries.append(partial(result.store, copies))

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        Step.current = self
        try:
            return function(*args, **kwargs)
        finally:
            Step.current = None


class Runtime:
    current: ClassVar["Runtime"]

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.capabilities = scheduler, Capabilities.of(scheduler)
        self.device = torch.device(scheduler.device)
        self.pairs, self.prefixes = PairScheduler(scheduler), SharedPrefixes()
        self.packing, self.fairness = Packing(scheduler, self.capabilities), Fairness()
        self.weights = Weights(scheduler.model_config)
        algorithm = getattr(scheduler.tp_worker, "dllm_algorithm", None)
        self.remasking: Denoiser | None = None
        if isinstance(algorithm, Remasking):
            self.remasking = Denoiser(scheduler, algorithm.block_size, algorithm.mask_id)
            algorithm.denoiser = self.remasking
        slots = len(scheduler.tp_worker.model_runner.req_to_token_pool.req_to_token)
        self.budgets = BudgetTable(slots, self.device)
        self._planned: list[Req] | None = None
        self._plan = Plan()

    def plan(self, batch: ScheduleBatch) -> Plan:
        """Most steps repeat the last batch, and comparing two lists reads none of its requests."""
        if self.remasking is not None:
            return self._plan
        prefills = batch.forward_mode.is_extend()
        if prefills or batch.reqs != self._planned:
            # After a prefill, even the same requests may hold other slots.
            self._planned = None if prefills else batch.reqs[:]
            self._plan = self._new_plan(batch)
        return self._plan

    def forget_plan(self) -> None:
        self._planned = None

    def _new_plan(self, batch: ScheduleBatch) -> Plan:
        if not any(req.ext_state for req in batch.reqs):
            return Plan()
        rows = prompt_rows(batch) if batch.return_logprob and batch.forward_mode.is_extend() else []
        return Plan(
            packs=PackedBatch.of(batch, self.packing),
            negatives=Negatives.of(rows, self.pairs.shadows),
            prompts=PromptLogprobs(batch, rows) if rows else None,
            mix=Mix.of(batch, self.pairs.shadows, self.device),
            budgets=Budgets.of(batch, self.budgets),
            outputs=OutputLogprobs.of(batch.reqs, self.device),
        )
