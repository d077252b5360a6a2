"""What we keep on a request in the scheduler, as `req.ext`."""

from dataclasses import dataclass, field

import numpy as np
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor

from sglang_ext.params import Params
from sglang_ext.srt.layers.remasking import Settings
from sglang_ext.srt.layers.thinking import Thought
from sglang_ext.srt.managers.tape import OutputRecords


@dataclass
class PromptScores:
    """Arrays over the scored prompt tokens, filled by position as chunks arrive."""

    start: int  # the position before the first scored token
    token_ids: np.ndarray  # from `start` on
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    filled: int = 0

    @property
    def length(self) -> int:
        return len(self.token_ids) - 1


@dataclass
class LogprobState:
    """Set on each request whose logprobs we compute."""

    top_k: int = 0
    candidate_ids: list[int] = field(default_factory=list)
    output: OutputRecords | None = None  # None where SGLang computes the output logprobs
    prompt: PromptScores | None = None


@dataclass
class Shadow:
    """Marks the unconditional half of a guided pair, which the client never sees."""

    # What its prefill leaves for the leader's: the last logits, or for scoring, the hidden rows.
    held: Tensor | None = None


@dataclass
class Trace:
    """A diffusion request's settings, and the step that fixed each of its output tokens."""

    settings: Settings
    steps: list[int] = field(default_factory=list)
    sent: int = 0


@dataclass
class ReqExt:
    params: Params
    refusal: str | None = None  # why the request cannot be served
    logprobs: LogprobState | None = None
    shared: int = 0  # leading tokens that other requests are likely to have too
    guided: bool = False
    shadow: Shadow | None = None
    thought: Thought | None = None
    trace: Trace | None = None


def logprobs_of(req: Req) -> LogprobState | None:
    return req.ext and req.ext.logprobs


def is_shadow(req: Req) -> bool:
    return req.ext is not None and req.ext.shadow is not None


def add_field() -> None:
    """A request that uses none of our features keeps this default, and costs us nothing."""
    Req.ext = None
