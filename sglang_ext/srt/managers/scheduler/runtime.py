"""What the hooks of one scheduler process share: its features, and the plan of its last batch."""

from typing import ClassVar

import torch

from sglang_ext.srt.compat.api import Req, ScheduleBatch, Scheduler
from sglang_ext.srt.layers.thinking import BudgetTable
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities
from sglang_ext.srt.managers.scheduler.guidance.mixing import Mix, Negatives
from sglang_ext.srt.managers.scheduler.guidance.scheduling import PairScheduler
from sglang_ext.srt.managers.scheduler.logprobs.output_logprobs import OutputLogprobs
from sglang_ext.srt.managers.scheduler.logprobs.prompt_logprobs import PromptLogprobs
from sglang_ext.srt.managers.scheduler.remasking.algorithm import Remasking
from sglang_ext.srt.managers.scheduler.remasking.loop import Denoiser
from sglang_ext.srt.managers.scheduler.req_state import prompt_rows
from sglang_ext.srt.managers.scheduler.scoring.fairness import Fairness
from sglang_ext.srt.managers.scheduler.scoring.packs import PackedBatch, Packing
from sglang_ext.srt.managers.scheduler.scoring.shared_prefixes import SharedPrefixes
from sglang_ext.srt.managers.scheduler.step import Plan
from sglang_ext.srt.managers.scheduler.thinking import Budgets


class Runtime:
    current: ClassVar["Runtime"]

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.capabilities = scheduler, Capabilities.of(scheduler)
        self.device = torch.device(scheduler.device)
        self.pairs, self.prefixes = PairScheduler(scheduler), SharedPrefixes()
        self.packing, self.fairness = Packing(scheduler, self.capabilities), Fairness()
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

    def _new_plan(self, batch: ScheduleBatch) -> Plan:
        if not any(req.ext_state for req in batch.reqs):
            return Plan()
        rows = prompt_rows(batch) if batch.return_logprob and batch.forward_mode.is_extend() else []
        return Plan(
            packs=PackedBatch.of(batch, self.packing),
            negatives=Negatives.of(rows, self.pairs.shadows),
            prompts=PromptLogprobs.of(batch, rows),
            mix=Mix.of(batch, self.pairs.shadows, self.device),
            budgets=Budgets.of(batch, self.budgets),
            outputs=OutputLogprobs.of(batch.reqs, self.device),
        )
