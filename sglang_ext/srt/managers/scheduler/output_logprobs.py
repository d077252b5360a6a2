"""Output logprobs in the scheduler: a step's logits in, records on each request out."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat.api import Req, envs
from sglang_ext.srt.layers.device import to_device, to_host
from sglang_ext.srt.layers.logprobs import record_layout, records
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE
from sglang_ext.srt.managers.io_struct import LogprobRequest
from sglang_ext.srt.managers.scheduler.req_state import OutputRecords, logprobs_of

Taker = tuple[int, Req, LogprobRequest, OutputRecords]  # the first is the request's row


class OutputLogprobs:
    """The requests of a batch that take our records. Each method returns the step's delivery."""

    def __init__(self, requests: int, takers: list[Taker], device: torch.device) -> None:
        self.requests, self.takers, self.device = requests, takers, device
        shapes = [(asked.top_k, len(asked.candidate_ids)) for _, _, asked, _ in takers]
        self.top_k, self.candidates = widest = tuple(map(max, zip(*shapes, strict=True)))
        # A request's own words, where a neighbour asks for more.
        self.columns = [
            None if shape == widest else record_layout.columns(*shape, within_top_k=self.top_k)
            for shape in shapes
        ]

    @classmethod
    def of(cls, reqs: list[Req], device: torch.device) -> "OutputLogprobs | None":
        takers = [
            (row, req, logprobs.asked, logprobs.output)
            for row, req in enumerate(reqs)
            if (logprobs := logprobs_of(req)) and logprobs.output
        ]
        return cls(len(reqs), takers, device) if takers else None

    def record(
        self, logits: Tensor, tokens: Tensor, accepted: records.Accepted | None = None
    ) -> Callable[[], None]:
        found = records.step_records(logits, tokens, self._settings, accepted)
        return partial(self._deliver, to_host(found))

    def record_exact(self, logprobs: Tensor, tokens: Tensor) -> Callable[[], None]:
        """Take SGLang's own logprobs, bit for bit."""
        found = records.exact_records(logprobs, tokens, self._settings)
        return partial(self._deliver, to_host(found))

    def _deliver(self, found: Tensor) -> None:
        array = found.numpy()
        data, size = array.tobytes(), array[0].nbytes
        for (row, req, _, output), columns in zip(self.takers, self.columns, strict=True):
            if columns is None:
                output.write(len(req.output_ids), data[row * size : (row + 1) * size])
            else:
                output.write(len(req.output_ids), array[row][:, columns].tobytes())

    @cached_property
    def _settings(self) -> records.Settings:
        """Made at first use, which is on the stream of the forward pass."""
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
