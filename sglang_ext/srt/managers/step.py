"""One forward pass, from the scheduler's launch to its result.

The head and the sampler do not know their requests, so they find them here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor

from sglang_ext.srt.managers.state import logprobs_of


class Unpruned(NamedTuple):
    """A prefill's hidden states, and SGLang's own way to pick the rows that get logits."""

    states: Tensor
    prune: Callable[[], tuple[Any, ...]]

    def last_rows(self, lengths: list[int], row_counts: list[int]) -> Tensor:
        """SGLang's pruned states, without its lists: so many rows, and at least one, of each."""
        spans = zip(accumulate(lengths), row_counts, strict=False)
        return torch.cat([self.states[end - max(count, 1) : end] for end, count in spans])


@dataclass
class Step:
    reqs: list[Req]
    deterministic: bool
    is_prefill: bool = False
    chunked: Req | None = None  # the request whose prefill goes on after this step
    # What hands results to their requests, once the copies to the host are complete.
    deliveries: list[Callable[[], None]] = field(default_factory=list)
    prompts_scored: bool = False
    unpruned: Unpruned | None = field(default=None, kw_only=True)

    current: ClassVar["Step | None"] = None

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        Step.current = self
        try:
            return function(*args, **kwargs)
        finally:
            Step.current = None


class Negatives(NamedTuple):
    """For each of SGLang's pruned states, the unconditional stream's state and the scale."""

    states: Tensor  # [R, H]
    scales: Tensor  # float32 [R], 1 where a row is not guided


def prompt_rows(reqs: list[Req], row_counts: list[int]) -> Iterator[tuple[Req, int, int]]:
    """Each of our requests with prompt rows among the pruned states: its first, and their number.

    SGLang keeps one row, for sampling, even where it counts none.
    """
    first_row = 0
    for req, count in zip(reqs, row_counts, strict=False):
        if (
            count > 0
            and logprobs_of(req)
            and 0 <= req.logprob_start_len < len(req.origin_input_ids)
        ):
            yield req, first_row, count
        first_row += max(count, 1)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Upload without a host sync."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" and array.size else tensor).to(
        device, non_blocking=True
    )


def to_host(tensor: Tensor) -> Tensor:
    """Start a copy into pinned memory. It is complete when the step's deliveries run."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
