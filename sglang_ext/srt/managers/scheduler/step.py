"""One forward pass, from the scheduler's launch to its result.

The head and the sampler do not know their requests, so they find them here.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from sglang_ext.srt.managers.scheduler.guidance.mixing import Mix, Negatives
from sglang_ext.srt.managers.scheduler.output_logprobs import OutputLogprobs
from sglang_ext.srt.managers.scheduler.prompt_logprobs import PromptLogprobs
from sglang_ext.srt.managers.scheduler.remasking.algorithm import Denoising
from sglang_ext.srt.managers.scheduler.thinking import Budgets


class Plan(NamedTuple):
    """Each feature's part in a batch, or None if no request uses it. Decoding reuses a plan."""

    prompts: PromptLogprobs | None = None
    negatives: Negatives | None = None
    mix: Mix | None = None
    budgets: Budgets | None = None
    outputs: OutputLogprobs | None = None
    denoising: Denoising | None = None


@dataclass
class Step:
    plan: Plan
    deterministic: bool
    sglang_logprobs: bool  # whether SGLang computes the output logprobs of some request
    # What hands results to their requests, once the copies to the host are complete.
    deliveries: list[Callable[[], None]] = field(default_factory=list)
    prompts_scored: bool = False  # a draft model's head may run after the target's
    input_ids: Tensor = field(init=False)  # set on the way to the sampler

    current: ClassVar["Step | None"] = None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        Step.current = self
        try:
            return function(*args, **kwargs)
        finally:
            Step.current = None
