"""What we keep on a request in the scheduler, as `req.ext`."""

from dataclasses import dataclass, field

import numpy as np
from sglang.srt.managers.schedule_batch import Req

from sglang_ext.params import Params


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
class OutputRecords:
    """One record per output token (see `layers.logprobs.records`), less those already sent."""

    record_bytes: int
    temperature: float
    data: bytearray = field(default_factory=bytearray)
    sent: int = 0


@dataclass
class ReqExt:
    """Set on each request whose logprobs we compute."""

    params: Params
    top_k: int
    candidate_ids: list[int]
    output: OutputRecords | None  # None where SGLang computes the output logprobs
    max_scored_tokens: int
    prompt: PromptScores | None = None


def add_field() -> None:
    """Give every request `ext`, and `ext_refusal`: why it cannot be served, if so."""
    Req.ext = Req.ext_refusal = None
