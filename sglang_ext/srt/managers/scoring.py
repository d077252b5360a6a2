"""Prompt logprobs in the scheduler: a prefill batch's rows in, arrays on each request out."""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.managers.schedule_batch import Req
from torch import Tensor

from sglang_ext.params import Params
from sglang_ext.srt.layers import Logprobs, fused_logprobs
from sglang_ext.srt.layers.guidance import mix
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.layers.logprobs.types import Wanted
from sglang_ext.srt.managers import heads
from sglang_ext.srt.managers.state import PromptScores, is_shadow
from sglang_ext.srt.managers.step import Negatives, Step, prompt_rows, to_device, to_host


class Span(NamedTuple):
    """A request's consecutive rows in this batch."""

    params: Params
    shared_ids: list[int]
    scores: PromptScores
    first_row: int  # in SGLang's pruned states
    offset: int  # in the request's arrays
    length: int

    def candidate_ids(self) -> np.ndarray:
        if (each := self.params.candidate_ids) is not None:
            return each.reshape(self.scores.length, -1)[self.offset : self.offset + self.length]
        shared = np.array(self.shared_ids, np.int32)
        return np.broadcast_to(shared, (self.length, len(shared)))


class Group:
    """Spans that want results of one shape, and so share a call. Usually that is all of them."""

    def __init__(
        self, spans: list[Span], wanted: Wanted, guided: bool, device: torch.device
    ) -> None:
        self.spans, self.wanted, self.guided = spans, wanted, guided
        self.rows = np.concatenate([np.arange(s.first_row, s.first_row + s.length) for s in spans])
        targets = np.concatenate([s.scores.token_ids[s.offset + 1 :][: s.length] for s in spans])
        self.row_indices, self.targets = to_device(np.stack([self.rows, targets]), device)
        heats = np.array([s.params.prompt_temperature for s in spans]).clip(1e-30, 1e30)
        self.temperatures = to_device(heats.astype("f4").repeat([s.length for s in spans]), device)
        candidates = np.concatenate([span.candidate_ids() for span in spans])
        self.candidate_ids = to_device(candidates, device).long() if candidates.size else None

    def deliver_later(self, step: Step, out: Logprobs) -> None:
        parts = out._asdict()
        if not self.wanted.top_k:
            del parts["top_logprobs"], parts["top_ids"]
        copies = {
            name: to_host(part if part.is_floating_point() else part.int())
            for name, part in parts.items()
            if part is not None
        }
        step.deliveries.append(partial(_deliver, self.spans, copies))


def _deliver(spans: list[Span], copies: dict[str, Tensor]) -> None:
    for name, copy in copies.items():
        array, row = copy.numpy(), 0
        for _, _, scores, _, offset, length in spans:
            part = array[row : row + length]
            if length == scores.length:
                scores.arrays[name] = part
            else:
                if name not in scores.arrays:
                    scores.arrays[name] = np.empty((scores.length, *part.shape[1:]), part.dtype)
                scores.arrays[name][offset : offset + length] = part
            scores.filled = offset + length
            row += length


def plan(
    reqs: list[Req], row_counts: list[int], vocab_size: int, device: torch.device
) -> list[Group]:
    shapes: dict[tuple[Wanted, bool, int], list[Span]] = defaultdict(list)
    for req, first_row, count in prompt_rows(reqs, row_counts):
        if is_shadow(req):
            continue
        params, ours = req.ext.params, req.ext.logprobs
        scores = ours.prompt = ours.prompt or _empty_scores(req, vocab_size)
        offset = req.extend_end - count - scores.start
        length = min(count, scores.length - offset)
        if length > 0:
            span = Span(params, ours.candidate_ids, scores, first_row, offset, length)
            wanted = Wanted(ours.top_k, params.return_entropy, params.return_ranks)
            guided = req.ext.guided and params.last_token is not None
            shapes[wanted, guided, span.candidate_ids().shape[1]].append(span)
    return [Group(spans, wanted, guided, device) for (wanted, guided, _), spans in shapes.items()]


def _empty_scores(req: Req, vocab_size: int) -> PromptScores:
    ids = np.array(req.origin_input_ids[req.logprob_start_len :], np.int32)
    if req.ext.params.last_token is not None:
        ids = np.append(ids, np.int32(req.ext.params.last_token))
    ids[(ids < 0) | (ids >= vocab_size)] = 0  # an image's placeholders, as SGLang reports them
    return PromptScores(req.logprob_start_len, ids)


def score_fused(
    step: Step,
    groups: list[Group],
    states: Tensor,
    negatives: Negatives | None,
    processor: Any,
    head: Any,
) -> None:
    options = heads.fused_options(processor, head.weight)
    for group in groups:
        hidden = states.index_select(0, group.row_indices).to(head.weight.dtype)
        if group.guided and negatives is not None:
            # The head is linear, so mixing its inputs mixes its logits. The mix stays float32.
            others, scales = (part[group.row_indices] for part in negatives)
            hidden = others.float().lerp_(hidden.float(), scales[:, None])
        out = fused_logprobs(
            hidden, head.weight, group.targets, group.wanted.top_k, group.temperatures,
            candidate_ids=group.candidate_ids, return_entropy=group.wanted.entropy,
            return_ranks=group.wanted.ranks, **options,
        )  # fmt: skip
        group.deliver_later(step, out)


class ChunkReader:
    """Stands in for SGLang's `get_logits_fn`, and scores each chunk of logits that it makes."""

    def __init__(
        self,
        step: Step,
        groups: list[Group],
        negatives: Negatives | None,
        get_logits: Callable[..., Tensor],
    ) -> None:
        self.step, self.negatives, self.get_logits, self.next_row = step, negatives, get_logits, 0
        self.results = [(group, _empty_result(group)) for group in groups]

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        logits = self.get_logits(states, *args, **kwargs)
        first, self.next_row = self.next_row, self.next_row + len(states)
        mixed = logits
        if self.negatives is not None:
            # A LoRA head is routed for this very chunk, so the other stream takes the same shape.
            others, scales = (part[first : self.next_row] for part in self.negatives)
            mixed = self.get_logits(others, *args, **kwargs | {"use_logits_buffer": False})
            mixed = mix(logits, mixed, scales[:, None], out=mixed)
        for group, out in self.results:
            span = slice(*(bisect.bisect_left(group.rows, row) for row in (first, self.next_row)))
            fused.score_logits(
                mixed if group.guided else logits, group.row_indices[span] - first,
                group.targets[span],
                group.temperatures[span],
                None if group.candidate_ids is None else group.candidate_ids[span],
                out.rows(span), exact=self.step.deterministic,
            )  # fmt: skip
        return logits

    def finish(self) -> None:
        for group, out in self.results:
            group.deliver_later(self.step, out)


def _empty_result(group: Group) -> Logprobs:
    candidates = None if group.candidate_ids is None else group.candidate_ids.shape[1]
    return Logprobs.empty(len(group.rows), group.wanted, candidates, group.targets.device)


def without_rows(metadata: LogitsMetadata) -> LogitsMetadata:
    """Metadata under which SGLang walks its chunks and keeps the sampled rows, but scores none."""
    return dataclasses.replace(
        metadata,
        extend_return_top_logprob=False,
        extend_token_ids_logprob=False,
        input_logprob_indices_cpu=[],
    )
