"""What the hooks of one scheduler process share: its features, and the step that is running."""

from dataclasses import dataclass, field
from typing import ClassVar

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from torch import Tensor

from sglang_ext.srt.layers.thinking import BudgetTable
from sglang_ext.srt.managers.abilities import Abilities
from sglang_ext.srt.managers.guidance.mixing import Mix
from sglang_ext.srt.managers.guidance.scheduling import PairScheduler
from sglang_ext.srt.managers.remasking.algorithm import Remasking
from sglang_ext.srt.managers.sharing import SharedPrefixes
from sglang_ext.srt.managers.state import is_shadow
from sglang_ext.srt.managers.step import Step
from sglang_ext.srt.managers.thinking.forcing import Forcing


@dataclass
class Launch(Step):
    """A step, with each feature's plan for it. A plan is None if no request uses the feature."""

    mix: Mix | None = None
    forcing: Forcing | None = None
    input_ids: Tensor = field(init=False)  # set on the way to the sampler

    current: ClassVar["Launch | None"]

    @staticmethod
    def running() -> "Launch | None":
        return Launch.current


class Runtime:
    current: ClassVar["Runtime"]

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.abilities = scheduler, Abilities.of(scheduler)
        self.pairs, self.prefixes = PairScheduler(scheduler), SharedPrefixes()
        self.remasks = isinstance(getattr(scheduler.tp_worker, "dllm_algorithm", None), Remasking)
        slots = len(scheduler.tp_worker.model_runner.req_to_token_pool.req_to_token)
        self.budgets = BudgetTable(slots, scheduler.device)
        self._decoding: tuple[list[Req], Mix | None, Forcing | None] = [], None, None
        # Most steps repeat the last batch, and comparing two lists reads none of its requests.
        self._sorted: tuple[list[Req], bool, list[Req]] = [], False, []

    def involves_us(self, reqs: list[Req]) -> bool:
        return (self._sorted if reqs == self._sorted[0] else self._sort(reqs))[1]

    def without_shadows(self, reqs: list[Req]) -> list[Req]:
        return (self._sorted if reqs == self._sorted[0] else self._sort(reqs))[2]

    def _sort(self, reqs: list[Req]) -> tuple[list[Req], bool, list[Req]]:
        visible = [req for req in reqs if not is_shadow(req)]
        self._sorted = reqs[:], any(req.ext for req in reqs), visible
        return self._sorted

    def launch(self, batch: ScheduleBatch) -> Launch:
        is_prefill = batch.forward_mode.is_extend()
        chunked = batch.chunked_req if is_prefill else None
        step = Launch(batch.reqs[:], self.abilities.deterministic, is_prefill, chunked)
        if self.remasks:
            return step
        if is_prefill or step.reqs != self._decoding[0]:
            paired = any(req.ext.guided or req.ext.shadow for req in step.reqs if req.ext)
            mix = Mix(step, self.pairs.shadows, self.budgets.words.device) if paired else None
            plans = mix or None, Forcing(step, batch, self.budgets) or None
            # After a prefill, even the same requests may hold other slots.
            self._decoding = ([] if is_prefill else step.reqs), *plans
        _, step.mix, step.forcing = self._decoding
        return step
