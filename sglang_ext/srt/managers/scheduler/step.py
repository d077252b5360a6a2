"""One forward pass, from the scheduler's launch to its result.

The head and the sampler do not know their requests, so they find them here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from sglang_ext.srt.layers.device import to_host
from sglang_ext.srt.managers.scheduler.guidance.mixing import Mix, Negatives
from sglang_ext.srt.managers.scheduler.logprobs.output_logprobs import OutputLogprobs
from sglang_ext.srt.managers.scheduler.logprobs.prompt_logprobs import PromptLogprobs
from sglang_ext.srt.managers.scheduler.req_state import Result, Store
from sglang_ext.srt.managers.scheduler.scoring.packs import PackedBatch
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
        """Those of a step's logprobs, in the order in which it computes them."""
        return [store for part in (self.prompts, self.outputs) if part for store in part.stores()]


@dataclass
class Step:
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
