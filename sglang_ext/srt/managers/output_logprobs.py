"""Output logprobs in the scheduler: a step's logits in, records on each request out.

To SGLang, these requests decode without logprobs, so it spends nothing on them.
"""

from functools import partial
from operator import attrgetter
from typing import ClassVar

import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor

from sglang_ext.srt.layers.logprobs import record_layout
from sglang_ext.srt.layers.logprobs.records import Accepted, StepScorer
from sglang_ext.srt.managers.abilities import Abilities
from sglang_ext.srt.managers.state import LogprobState, logprobs_of
from sglang_ext.srt.managers.step import Step, to_device
from sglang_ext.srt.managers.tape import OutputRecords, Tape

_output_ids = attrgetter("output_ids")


def take_over(
    req: Req, abilities: Abilities, request: TokenizedGenerateReqInput | None = None
) -> str | None:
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
        if request is not None and request.logprob_start_len == -1:
            # With no prompt to score, even the prefill is a plain one to SGLang.
            req.return_logprob = request.return_logprob = False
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

    _last: ClassVar[tuple[list[Req], "Plan | None"]] = [], None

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
        for row, _, ext, output in asking:
            temperatures[row] = output.temperature
            candidate_ids[row, : len(ext.candidate_ids)] = ext.candidate_ids
            own, whole = (ext.top_k, len(ext.candidate_ids)), (top_k, candidates)
            columns = None if own == whole else record_layout.columns(*own, within_top_k=top_k)
            self.takers.append((output, row, columns))
        self.scorer = StepScorer(
            to_device(temperatures, device), top_k, to_device(candidate_ids, device)
        )
        self._words, self._pinned = record_layout.words(top_k, candidates), device.type == "cuda"
        self._tape: Tape | None = None

    @classmethod
    def of(cls, step: Step | None, device: torch.device) -> "Plan | None":
        """The step's plan, or None if none of its requests takes our output logprobs."""
        if step is None:
            cls._last = [], None
        elif cls._last[0] != step.reqs:
            asked = any(ext and ext.output for ext in map(logprobs_of, step.reqs))
            cls._last = step.reqs, cls(step.reqs, device) if asked else None
        return cls._last[1]

    def record(
        self, step: Step, logits: Tensor, tokens: Tensor, accepted: Accepted | None = None
    ) -> None:
        buffer, turn = self._reserve(step, 1 if accepted is None else accepted.rows.shape[1])
        self.scorer(logits, tokens, accepted, buffer, turn)

    def choose_greedily(self, step: Step, logits: Tensor) -> Tensor:
        """Each row's argmax, which the pass that records it finds anyway."""
        tokens = logits.new_empty(len(self.reqs), dtype=torch.int64)
        self.scorer(logits, tokens, None, *self._reserve(step, 1), greedy=True)
        return tokens

    def record_exact(self, step: Step, logprobs: Tensor, tokens: Tensor) -> None:
        """Take SGLang's own logprobs, bit for bit."""
        buffer, turn = self._reserve(step, 1)
        buffer[turn].copy_(self.scorer.exact(logprobs, tokens), non_blocking=self._pinned)

    def _reserve(self, step: Step, width: int) -> tuple[Tensor, int]:
        """The step's place on a tape. Its delivery, and then its readers, keep the tape alive."""
        tape = self._tape
        if tape is None or tape.launched == tape.steps or tape.width != width:
            tape = self._tape = Tape(len(self.reqs), width, self._words, self._pinned)
        tape.launched += 1
        step.deliveries.append(partial(self._deliver, tape))
        return tape.buffer, tape.launched - 1

    def _deliver(self, tape: Tape) -> None:
        """Note where the step's tokens will go, before SGLang commits them."""
        if not tape.positions:
            for output, row, columns in self.takers:
                output.follow(tape, row, columns)
        tape.positions.append(list(map(len, map(_output_ids, self.reqs))))
