"""Output logprobs in the scheduler: a step's logits in, records on each request out.

To SGLang, these requests decode without logprobs, so it spends nothing on them.
"""

from functools import partial
from typing import ClassVar

import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor

from sglang_ext.srt.layers.logprobs import record_layout
from sglang_ext.srt.layers.logprobs.records import Accepted, StepScorer
from sglang_ext.srt.managers.abilities import Abilities
from sglang_ext.srt.managers.state import LogprobState, OutputRecords, logprobs_of
from sglang_ext.srt.managers.step import Step, to_device, to_host


def take_over(req: Req, abilities: Abilities) -> str | None:
    """Make a new request's logprobs ours, as far as this server allows, or say why it fails."""
    options = req.ext.params
    if abilities.obstacle:
        refusal = f"logprob_arrays and scoring cannot be combined with {abilities.obstacle}"
        return refusal if options.logprob_arrays else None
    asked = req.logprob
    ours = LogprobState(int(asked.top_logprobs_num), list(asked.token_ids_logprob or ()))
    req.ext.logprobs, generates = ours, req.sampling_params.max_new_tokens != 0
    if generates and not abilities.output_obstacle:
        ours.output = _new_records(req, ours.top_k, len(ours.candidate_ids))
    if ours.output is not None or (options.logprob_arrays and not generates):
        asked.top_logprobs_num, asked.token_ids_logprob = 0, None
    elif options.return_entropy or options.return_ranks:
        return f"an output's entropy and ranks cannot be combined with {abilities.output_obstacle}"
    return None


def _new_records(req: Req, top_k: int, candidates: int) -> OutputRecords:
    sampling = req.sampling_params
    unscaled = sampling.top_k == 1 or envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get()
    size = 4 * record_layout.words(top_k, candidates)
    return OutputRecords(size, 1.0 if unscaled else min(sampling.temperature, 1e30))


class Plan:
    """A batch's settings on the device. It is built anew only when the requests change."""

    _last: ClassVar["Plan | None"] = None

    def __init__(self, reqs: list[Req], device: torch.device) -> None:
        self.reqs = reqs
        asking = [
            (row, req, ext, ext.output)
            for row, req in enumerate(reqs)
            if (ext := logprobs_of(req)) and ext.output
        ]
        # Whether SGLang still has output logprobs of its own to compute.
        self.leaves_some = sum(req.return_logprob for req in reqs) > sum(
            req.return_logprob for _, req, _, _ in asking
        )
        top_k = max((ext.top_k for _, _, ext, _ in asking), default=0)
        candidates = max((len(ext.candidate_ids) for _, _, ext, _ in asking), default=0)
        temperatures = np.ones(len(reqs), np.float32)
        candidate_ids = np.zeros((len(reqs), candidates), np.int64)
        self.takers = []
        for row, req, ext, output in asking:
            temperatures[row] = output.temperature
            candidate_ids[row, : len(ext.candidate_ids)] = ext.candidate_ids
            own, whole = (ext.top_k, len(ext.candidate_ids)), (top_k, candidates)
            columns = None if own == whole else record_layout.columns(*own, within_top_k=top_k)
            self.takers.append((row, req, output, columns))
        self.scorer = StepScorer(
            to_device(temperatures, device), top_k, to_device(candidate_ids, device)
        )
        self.spare: list[tuple[Tensor, np.ndarray]] = []  # host buffers that no step is using

    @classmethod
    def of(cls, step: Step | None, device: torch.device) -> "Plan | None":
        """The step's plan, or None if none of its requests takes our output logprobs."""
        if step is None:
            cls._last = None
            return None
        if cls._last is None or cls._last.reqs != step.reqs:
            cls._last = cls(step.reqs, device)
        return cls._last if cls._last.takers else None

    def record(
        self, step: Step, logits: Tensor, tokens: Tensor, accepted: Accepted | None = None
    ) -> None:
        self._send(step, self.scorer(logits, tokens, accepted))

    def record_exact(self, step: Step, logprobs: Tensor, tokens: Tensor) -> None:
        """Take SGLang's own logprobs, bit for bit."""
        self._send(step, self.scorer.exact(logprobs, tokens))

    def _send(self, step: Step, records: Tensor) -> None:
        if self.spare and self.spare[-1][1].shape == records.shape:
            buffer, array = self.spare.pop()
            buffer.copy_(records, non_blocking=records.is_cuda)
        else:
            buffer = to_host(records)
            array = buffer.numpy()
        step.deliveries.append(partial(self._deliver, buffer, array))

    def _deliver(self, buffer: Tensor, array: np.ndarray) -> None:
        """Write every slot at the request's next position, before SGLang commits the tokens.

        Whatever SGLang then drops (rejected drafts, a retracted step, a middle chunk's token)
        lies beyond the output's end, and is overwritten or never sent.
        """
        flat, size = array.data.cast("B"), array.strides[0]
        for row, req, output, columns in self.takers:
            own = (
                flat[row * size : (row + 1) * size]
                if columns is None
                else array[row][:, columns].tobytes()
            )
            position = len(req.output_ids) - output.sent
            if position >= 0:
                output.data[position * output.record_bytes :] = own
        self.spare.append((buffer, array))
