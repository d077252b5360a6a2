"""Prompt logprobs in the scheduler: a prefill batch's rows in, arrays on each request out."""

import bisect
import dataclasses
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_ext.api.wire import BFLOAT16
from sglang_ext.srt.compat.api import LogitsMetadata, Req, ScheduleBatch
from sglang_ext.srt.layers import Logprobs, fused_logprobs
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.guidance import mix
from sglang_ext.srt.layers.logprobs import chunks
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE, MIN_TEMPERATURE, Wanted
from sglang_ext.srt.managers.io_struct import LogprobRequest
from sglang_ext.srt.managers.scheduler import req_state
from sglang_ext.srt.managers.scheduler.logprobs import lm_head
from sglang_ext.srt.managers.scheduler.req_state import PromptRows, PromptScores, Result, Store

# For each pruned state, the unconditional stream's state [R, H], and the guidance scale [R].
Others = tuple[Tensor, Tensor]


class Span(NamedTuple):
    """A request's scored tokens in this batch."""

    asked: LogprobRequest
    scores: PromptScores
    place: slice  # in the request's arrays
    rows: np.ndarray  # in SGLang's pruned states

    def candidate_ids(self) -> np.ndarray:
        item, rows = self.asked.item, self.asked.rows
        if (each := rows.ids if rows else item.candidate_ids if item else None) is not None:
            return np.frombuffer(each, np.int32).reshape(len(self.scores.positions), -1)[self.place]
        shared = np.array(self.asked.candidate_ids, np.int32)
        return np.broadcast_to(shared, (len(self.rows), len(shared)))


class Shape(NamedTuple):
    wanted: Wanted
    guided: bool
    candidates: int
    hidden_states: bool


class Group:
    """Spans that want results of one shape, and so share a call. Usually that is all of them."""

    def __init__(self, spans: list[Span], shape: Shape, states: Tensor) -> None:
        self.spans, self.wanted, self.guided = spans, shape.wanted, shape.guided
        device, self.kept_states = states.device, states if shape.hidden_states else None
        self.rows = np.concatenate([span.rows for span in spans])
        targets = np.concatenate([span.scores.token_ids[span.place] for span in spans])
        self.row_indices, self.targets = to_device(np.stack([self.rows, targets]), device)
        each = np.repeat([s.asked.prompt_temperature for s in spans], [len(s.rows) for s in spans])
        each = each.clip(MIN_TEMPERATURE, MAX_TEMPERATURE).astype(np.float32)
        self.temperatures = to_device(each, device)
        candidates = np.concatenate([span.candidate_ids() for span in spans])
        self.candidate_ids = to_device(candidates, device).long() if candidates.size else None

    def empty(self) -> Logprobs:
        candidates = None if self.candidate_ids is None else self.candidate_ids.shape[1]
        return Logprobs.empty(len(self.rows), self.wanted, candidates, self.targets.device)

    def result(self, out: Logprobs) -> Result:
        parts = out._asdict()
        if not self.wanted.top_k:
            del parts["top_logprobs"], parts["top_ids"]
        tensors = {
            name: part if part.is_floating_point() else part.int()
            for name, part in parts.items()
            if part is not None
        }
        if self.kept_states is not None:
            tensors["hidden_states"] = self.kept_states.index_select(0, self.row_indices)
        return Result(partial(_store, self.spans), tensors)


def _as_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def _store(spans: list[Span], copies: dict[str, Tensor]) -> None:
    for name, copy in copies.items():
        array, row = _as_array(copy), 0
        for _, scores, place, rows in spans:
            part, length = array[row : row + len(rows)], len(scores.positions)
            if len(part) == length:
                scores.arrays[name] = part
            else:
                if name not in scores.arrays:
                    scores.arrays[name] = np.empty((length, *part.shape[1:]), part.dtype)
                scores.arrays[name][place] = part
            scores.filled = place.stop
            row += len(part)


class PromptLogprobs:
    """A prefill's scored tokens, by the shape of their results."""

    def __init__(self, batch: ScheduleBatch, ours: list[PromptRows]) -> None:
        # SGLang has rows of its own to score: of a front end without our hooks, for instance.
        self.shares_batch = any(
            req.return_logprob and req_state.logprobs_of(req) is None and skipped < length
            for req, length, skipped in zip(
                batch.reqs, batch.extend_lens, batch.extend_logprob_start_lens, strict=False
            )
        )
        self._shapes: dict[Shape, list[Span]] = defaultdict(list)
        for rows in ours:
            if not req_state.is_shadow(rows.req):
                self._add(rows, batch.model_config.vocab_size)
            if rows.req.extend_end >= len(rows.req.origin_input_ids):
                # After a retraction, it may take its whole prompt from the prefix cache.
                rows.req.ext_state.logprobs.start = -1

    def _add(self, rows: PromptRows, vocab_size: int) -> None:
        req, first_row, first_position, size = rows
        state, ours = req.ext_state, req.ext_state.logprobs
        scores = ours.prompt = ours.prompt or _empty_scores(req, ours.asked, vocab_size)
        place = slice(*scores.positions.searchsorted([first_position, first_position + size]))
        if place.start < place.stop:
            asked, shift = ours.asked, first_row - first_position
            span = Span(asked, scores, place, scores.positions[place] + shift)
            wanted = Wanted(asked.top_k, asked.entropy, asked.ranks)
            if asked.vllm_top_k is not None:
                wanted = Wanted(max(asked.top_k, asked.vllm_top_k), asked.entropy, True)
            pack, candidates = req_state.pack_of(req), span.candidate_ids().shape[1]
            guided = bool(pack.negatives) if pack else state.guided and state.is_item
            self._shapes[Shape(wanted, guided, candidates, bool(asked.hidden_states))].append(span)

    def groups(self, states: Tensor) -> list[Group]:
        """Call it on the stream of the forward pass, with the head's input."""
        return [Group(spans, shape, states) for shape, spans in self._shapes.items()]

    def stores(self) -> list[Store]:
        return [partial(_store, spans) for spans in self._shapes.values()]


def _empty_scores(req: Req, asked: LogprobRequest, vocab_size: int) -> PromptScores:
    start = req.logprob_start_len  # SGLang moves it past an encoder's tokens
    ids, item = np.array(req.origin_input_ids[start:], np.int32), asked.item
    if item is not None:
        ids = np.append(ids, np.int32(item.last_token))
    ids[(ids < 0) | (ids >= vocab_size)] = 0  # an image's placeholders, as SGLang reports them
    if item is not None and item.positions is not None:
        scored = np.frombuffer(item.positions, np.int32).astype(np.int64)
        targets = np.frombuffer(item.pack.targets, np.int32) if item.pack else ids[scored - start]
        return PromptScores(int(ids[0]), scored - 1, targets.copy())
    return PromptScores(int(ids[0]), np.arange(start, start + len(ids) - 1), ids[1:])


def score_fused(
    groups: list[Group], states: Tensor, others: Others | None, processor: Any, head: Any
) -> list[Result]:
    options, results = lm_head.fused_options(processor, head), []
    for group in groups:
        hidden = states.index_select(0, group.row_indices).to(head.weight.dtype)
        if group.guided and others is not None:
            # The head is linear, so mixing its inputs mixes its logits. The mix stays float32.
            negative, scales = (part[group.row_indices] for part in others)
            hidden = negative.float().lerp_(hidden.float(), scales[:, None])
        out = fused_logprobs(
            hidden, head.weight, group.targets, group.wanted.top_k, group.temperatures,
            candidate_ids=group.candidate_ids, return_entropy=group.wanted.entropy,
            return_ranks=group.wanted.ranks, ignore_index=None, **options,
        )  # fmt: skip
        results.append(group.result(out))
    return results


class ChunkReader:
    """Stands in for SGLang's `get_logits_fn`, and scores each chunk of logits that it makes."""

    def __init__(
        self, groups: list[Group], others: Others | None, get_logits: Any, exact: bool
    ) -> None:
        self.others, self.get_logits, self.exact, self.next_row = others, get_logits, exact, 0
        self.filled = [(group, group.empty()) for group in groups]

    def __call__(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        logits = self.get_logits(states, *args, **kwargs)
        first, self.next_row = self.next_row, self.next_row + len(states)
        mixed = logits
        if self.others is not None:
            # A LoRA head is routed for this very chunk, so the other stream takes the same shape.
            negative, scales = (part[first : self.next_row] for part in self.others)
            mixed = self.get_logits(negative, *args, **kwargs | {"use_logits_buffer": False})
            mixed = mix(logits, mixed, scales[:, None], out=mixed)
        for group, out in self.filled:
            span = slice(*(bisect.bisect_left(group.rows, row) for row in (first, self.next_row)))
            ids = None if group.candidate_ids is None else group.candidate_ids[span]
            asked = group.targets[span], group.temperatures[span], ids
            source, rows = mixed if group.guided else logits, group.row_indices[span] - first
            chunks.score_logits(source, rows, *asked, out.rows(span), exact=self.exact)
        return logits

    def results(self) -> list[Result]:
        return [group.result(out) for group, out in self.filled]


def without_rows(metadata: LogitsMetadata) -> LogitsMetadata:
    """Metadata under which SGLang walks its chunks and keeps the sampled rows, but scores none."""
    return dataclasses.replace(
        metadata,
        extend_return_top_logprob=False,
        extend_token_ids_logprob=False,
        input_logprob_indices_cpu=[],
    )
