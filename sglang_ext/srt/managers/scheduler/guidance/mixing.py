"""Guidance in a batch: logits are mixed before sampling, and both halves take one token."""

from collections.abc import Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.compat.api import FINISH_ABORT, Req, ScheduleBatch, finish_after_step
from sglang_ext.srt.layers import guidance
from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.managers.scheduler.req_state import PromptRows, Shadow, is_shadow, pack_of


class LoneLeader(NamedTuple):
    """A leader whose shadow was prefilled in an earlier batch."""

    row: int
    scale: float
    shadow: Shadow
    slot: int | None  # the shadow's, unless it has ended, or takes the token as a draft's root
    normalized: bool


class Mix:
    """Mixes the logits of a batch's generating pairs, and gives both halves one token."""

    def __init__(
        self, batch: ScheduleBatch, shadows: Mapping[Req, Req], device: torch.device
    ) -> None:
        self.requests, self.device = len(batch.reqs), device
        prefills = batch.forward_mode.is_extend()
        chunked = batch.chunked_req if prefills else None
        rows = {req: row for row, req in enumerate(batch.reqs) if req is not chunked}
        self.lone_shadows = {
            req: row for req, row in rows.items() if is_shadow(req) and not req.ext_state.logprobs
        }
        self.pairs: list[tuple[int, int]] = []
        self.scales: list[float] = []
        self.normalized: list[int] = []
        self.lone_leaders: list[LoneLeader] = []
        self._rows: dict[int, list[Tensor]] = {}
        for leader, row in rows.items():
            if (state := leader.ext_state) is None or not state.guided or state.is_item:
                continue
            shadow, scale = shadows.get(leader), state.asked.guidance.scale
            # Only a penalty or a processor can tell raw logits from logprobs.
            penalized = leader.sampling_params.repetition_penalty != 1
            normalized = penalized or bool(leader.custom_logit_processor)
            if shadow in self.lone_shadows:
                self.pairs.append((row, self.lone_shadows.pop(shadow)))
                self.scales.append(scale)
                self.normalized += self.pairs[-1] if normalized else ()
            elif shadow is not None and prefills:
                is_fed = shadow.kv.holds_kv and batch.spec_algorithm.is_none()
                slot = shadow.kv.req_pool_idx if is_fed else None
                lone = LoneLeader(row, scale, shadow.ext_state.shadow, slot, normalized)
                self.lone_leaders.append(lone)
            else:
                lost = "guidance lost its negative prompt", HTTPStatus.INTERNAL_SERVER_ERROR
                finish_after_step(leader, FINISH_ABORT(*lost))

    @classmethod
    def of(
        cls, batch: ScheduleBatch, shadows: Mapping[Req, Req], device: torch.device
    ) -> "Mix | None":
        states = filter(None, (req.ext_state for req in batch.reqs))
        if not any(state.guided or state.shadow for state in states):
            return None
        mix = cls(batch, shadows, device)
        return mix if mix.pairs or mix.lone_shadows or mix.lone_leaders else None

    def before_sampling(self, logits: Tensor) -> None:
        for shadow, row in self.lone_shadows.items():
            shadow.ext_state.shadow.held = logits[row].clone()
        for lone in self.lone_leaders:
            cond, uncond, lone.shadow.held = logits[lone.row], lone.shadow.held, None
            assert uncond is not None
            if lone.normalized:
                cond, uncond = cond.log_softmax(0), uncond.log_softmax(0)
            logits[lone.row] = guidance.mix(cond, uncond, lone.scale)
        self.mix_pairs(logits)

    def mix_pairs(self, logits: Tensor, nodes: int = 1) -> None:
        """Under speculation, each request has a row of `logits` for each of its `nodes`."""
        if self.pairs:
            pairs, scales, normalized = self._uploaded(nodes)
            if self.normalized:
                logits[normalized] = logits[normalized].log_softmax(1)
            guidance.mix_pairs(logits, pairs, scales)

    def shared(self, of_requests: Tensor) -> Tensor:
        """Return a copy in which each shadow's row is its leader's."""
        return of_requests.index_select(0, self._sources) if self.pairs else of_requests

    def shared_accept(self, tokens: Tensor, lengths: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        """Return a verify step's outcome, with each shadow keeping what its leader keeps."""
        tokens, rows = self.shared(tokens.view(self.requests, -1)), self.shared(rows)
        starts = torch.arange(0, tokens.numel(), tokens.shape[1], device=rows.device)[:, None]
        own = torch.where(rows < 0, rows, rows % tokens.shape[1] + starts).to(rows.dtype)
        return tokens.flatten(), self.shared(lengths), own

    def after_sampling(self, tokens: Tensor, future_map: Any) -> Tensor:
        """Return `tokens` with each leader's in its shadow's row, or else in `future_map`."""
        for row, _, _, slot, _ in self.lone_leaders:
            if slot is not None:
                future_map.stash_bonus_tokens(slice(slot, slot + 1), tokens[row : row + 1])
        return self.shared(tokens)

    @cached_property
    def sources(self) -> np.ndarray:
        """Each request's own row, or its leader's."""
        sources, (leaders, shadows) = np.arange(self.requests), np.reshape(self.pairs, (-1, 2)).T
        sources[shadows.astype(int)] = leaders
        return sources

    # These are uploaded at first use, which is on the stream of the forward pass.

    @cached_property
    def _sources(self) -> Tensor:
        return to_device(self.sources, self.device)

    def _uploaded(self, nodes: int) -> list[Tensor]:
        if nodes not in self._rows:
            pairs = np.array(self.pairs)[:, None] * nodes + np.arange(nodes)[:, None]
            normalized = np.array(self.normalized, "i8")[:, None] * nodes + np.arange(nodes)
            arrays = (
                pairs.reshape(-1, 2),
                np.array(self.scales, "f4").repeat(nodes),
                normalized.ravel(),
            )
            self._rows[nodes] = [to_device(array, self.device) for array in arrays]
        return self._rows[nodes]


class Negatives(NamedTuple):
    """A prefill's scored pairs: each half's rows, with the shadow that it writes or reads."""

    halves: list[tuple[PromptRows, Shadow]]
    packed: list[tuple[np.ndarray, float]]  # a pack holds both halves: their rows, and its scale

    @classmethod
    def of(cls, ours: list[PromptRows], shadows: Mapping[Req, Req]) -> "Negatives | None":
        halves = [
            (rows, state.shadow or shadows[rows.req].ext_state.shadow)
            for rows in ours
            if (state := rows.req.ext_state).shadow or (state.guided and state.is_item)
        ]
        packed = []
        for req, first_row, first_position, size in ours:
            pack, logprobs = pack_of(req), req.ext_state.logprobs
            if pack and pack.negatives and size == len(req.origin_input_ids) - logprobs.start:
                both = np.frombuffer(logprobs.asked.item.positions + pack.negatives, np.int32)
                rows = both.reshape(2, -1).astype(np.int64) + (first_row - first_position - 1)
                packed.append((rows, pack.scale))
        return cls(halves, packed) if halves or packed else None

    def pair(self, states: Tensor) -> tuple[Tensor, Tensor] | None:
        """Hold the shadows' rows of `states`. Returns each row's other state, and its scale."""
        others, scales = None, np.ones(len(states), np.float32)
        if self.packed:
            sources = np.arange(len(states))
            for (own, negative), scale in self.packed:
                sources[own], scales[own] = negative, scale
            others = states.index_select(0, to_device(sources, states.device))
        for (req, first_row, first_position, size), shadow in self.halves:
            rows, offset = slice(first_row, first_row + size), first_position - req.ext_state.shared
            if shadow.held is None:
                scored = len(req.origin_input_ids) - req.ext_state.shared
                shadow.held = states.new_empty(scored, states.shape[1])
            if is_shadow(req):
                shadow.held[offset : offset + size] = states[rows]
            else:
                others = states.clone() if others is None else others
                others[rows] = shadow.held[offset : offset + size]
                scales[rows] = req.ext_state.asked.guidance.scale
        return None if others is None else (others, to_device(scales, states.device))
