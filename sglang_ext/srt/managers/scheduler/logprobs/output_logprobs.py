"""Output logprobs in the scheduler: a step's logits in, records on each request out."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat.api import Req, envs
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.logprobs.scan import record_layout, records
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE
from sglang_ext.srt.managers.io_struct import LogprobRequest
from sglang_ext.srt.managers.scheduler.req_state import OutputRecords, Result, Store, logprobs_of

Taker = tuple[int, Req, LogprobRequest, OutputRecords]  # the first is the request's row
# Up to this k, and this many candidates, a row costs about one read of its logits.
_NARROW = 128


class OutputLogprobs:
    """The requests of a batch that take our records, grouped so that none pays for a wider one."""

    def __init__(self, groups: list["_Group"]) -> None:
        self.groups = groups

    @classmethod
    def of(cls, reqs: list[Req], device: torch.device) -> "OutputLogprobs | None":
        by_width: dict[tuple[int, int], list[Taker]] = defaultdict(list)
        for row, req in enumerate(reqs):
            if (logprobs := logprobs_of(req)) and logprobs.output:
                asked = logprobs.asked
                width = _doublings(asked.top_k), _doublings(len(asked.candidate_ids))
                by_width[width].append((row, req, asked, logprobs.output))
        groups = [_Group(len(reqs), takers, any(w), device) for w, takers in by_width.items()]
        return cls(groups) if groups else None

    def record(
        self, logits: Tensor, tokens: Tensor, accepted: records.Accepted | None = None
    ) -> list[Result]:
        return [group.record(logits, tokens, accepted) for group in self.groups]

    def record_exact(self, logprobs: Tensor, tokens: Tensor) -> list[Result]:
        """Take SGLang's own logprobs, bit for bit."""
        return [group.record_exact(logprobs, tokens) for group in self.groups]

    def stores(self) -> list[Store]:
        return [group.store for group in self.groups]


def _doublings(width: int) -> int:
    return (max(width - 1, 0) // _NARROW).bit_length()


class _Group:
    """A narrow group reads the whole batch in place. A wide one takes its own rows out first."""

    def __init__(
        self, requests: int, takers: list[Taker], wide: bool, device: torch.device
    ) -> None:
        self.device, self.rows = device, None
        if wide and len(takers) < requests:
            self.rows, requests = np.array([row for row, *_ in takers]), len(takers)
            takers = [(place, *taker[1:]) for place, taker in enumerate(takers)]
        self.requests, self.takers = requests, takers
        shapes = [(asked.top_k, len(asked.candidate_ids)) for _, _, asked, _ in takers]
        self.top_k, self.candidates = widest = tuple(map(max, zip(*shapes, strict=True)))
        # A request's own words, where a neighbour asks for more.
        self.columns = [
            None if shape == widest else record_layout.columns(*shape, within_top_k=self.top_k)
            for shape in shapes
        ]

    def record(self, logits: Tensor, tokens: Tensor, accepted: records.Accepted | None) -> Result:
        if accepted is None:
            logits, tokens = self._own(logits), self._own(tokens)
        else:
            accepted = records.Accepted(*map(self._own, accepted))
        found = records.step_records(logits, tokens, self._settings, accepted)
        return Result(self.store, {"records": found})

    def record_exact(self, logprobs: Tensor, tokens: Tensor) -> Result:
        found = records.exact_records(self._own(logprobs), self._own(tokens), self._settings)
        return Result(self.store, {"records": found})

    def store(self, copies: dict[str, Tensor]) -> None:
        array = copies["records"].numpy()
        data, size = array.tobytes(), array[0].nbytes
        for (row, req, _, output), columns in zip(self.takers, self.columns, strict=True):
            if columns is None:
                output.write(len(req.output_ids), data[row * size : (row + 1) * size])
            else:
                output.write(len(req.output_ids), array[row][:, columns].tobytes())

    def _own(self, of_batch: Tensor) -> Tensor:
        return of_batch if self._rows is None else of_batch.index_select(0, self._rows)

    # These are made at first use, which is on the stream of the forward pass.

    @cached_property
    def _rows(self) -> Tensor | None:
        return None if self.rows is None else to_device(self.rows, self.device)

    @cached_property
    def _settings(self) -> records.Settings:
        temperatures = np.ones(self.requests, np.float32)
        candidate_ids = np.zeros((self.requests, self.candidates), np.int64)
        scaled = not envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()
        for row, req, asked, _ in self.takers:
            if scaled and req.sampling_params.top_k != 1:
                temperatures[row] = min(req.sampling_params.temperature, MAX_TEMPERATURE)
            if asked.candidate_ids:
                candidate_ids[row, : len(asked.candidate_ids)] = asked.candidate_ids
        return records.Settings(
            to_device(temperatures, self.device), self.top_k, to_device(candidate_ids, self.device)
        )
