"""Guidance within a step: logits are mixed before sampling, and both halves take one token."""

from collections.abc import Mapping
from functools import cached_property
from http import HTTPStatus
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from torch import Tensor

from sglang_ext.srt.layers import guidance
from sglang_ext.srt.managers.guidance.admission import is_scored
from sglang_ext.srt.managers.state import Shadow, is_shadow
from sglang_ext.srt.managers.step import Negatives, Step, prompt_rows, to_device


class Late(NamedTuple):
    """A leader whose shadow was prefilled in an earlier batch."""

    row: int
    scale: float
    shadow: Shadow
    slot: int | None  # the shadow's, unless it has ended
    normalized: bool


class Mix:
    """A batch's pairs, as its launch finds them. Decoding reuses it while the batch is the same."""

    def __init__(self, step: Step, shadows: Mapping[Req, Req], device: torch.device) -> None:
        self.reqs, self.device = step.reqs, device
        rows = {req: row for row, req in enumerate(step.reqs) if req is not step.chunked}
        self.holds = {
            req: row for req, row in rows.items() if is_shadow(req) and not req.ext.logprobs
        }
        self.pairs: list[tuple[int, int]] = []
        self.scales: list[float] = []
        self.normalized: list[int] = []
        self.late: list[Late] = []
        for leader, row in rows.items():
            if leader.ext is None or not leader.ext.guided or is_scored(leader):
                continue
            shadow, scale = shadows.get(leader), leader.ext.params.guidance_scale
            # Only these see the constant by which logits differ from logprobs.
            normalized = leader.sampling_params.repetition_penalty != 1 or bool(
                leader.custom_logit_processor
            )
            if shadow in self.holds:
                self.pairs.append((row, self.holds.pop(shadow)))
                self.scales.append(scale)
                self.normalized += self.pairs[-1] if normalized else ()
            elif shadow is not None and step.is_prefill:
                slot = shadow.kv.req_pool_idx if shadow.kv.holds_kv else None
                self.late.append(Late(row, scale, shadow.ext.shadow, slot, normalized))
            else:
                leader.to_finish = FINISH_ABORT(
                    "guidance lost its negative prompt", HTTPStatus.INTERNAL_SERVER_ERROR
                )

    def __bool__(self) -> bool:
        return bool(self.pairs or self.holds or self.late)

    def before_sampling(self, logits: Tensor) -> None:
        for shadow, row in self.holds.items():
            shadow.ext.shadow.held = logits[row].clone()
        for late in self.late:
            cond, uncond, late.shadow.held = logits[late.row], late.shadow.held, None
            assert uncond is not None
            if late.normalized:
                cond, uncond = cond.log_softmax(0), uncond.log_softmax(0)
            logits[late.row] = guidance.mix(cond, uncond, late.scale)
        if self.pairs:
            pairs, scales, normalized, _ = self._tensors
            if self.normalized:
                logits[normalized] = logits[normalized].log_softmax(1)
            guidance.mix_pairs(logits, pairs, scales)

    def after_sampling(self, tokens: Tensor, future_map: Any) -> Tensor:
        """`future_map` holds each slot's next input."""
        for row, _, _, slot, _ in self.late:
            if slot is not None:
                future_map.stash_bonus_tokens(slice(slot, slot + 1), tokens[row : row + 1])
        return tokens.index_select(0, self._tensors[3]) if self.pairs else tokens

    @cached_property
    def _tensors(self) -> tuple[Tensor, ...]:
        """Made at first use, which is on the stream of the forward pass."""
        pairs, sources = np.array(self.pairs), np.arange(len(self.reqs))
        sources[pairs[:, 1]] = pairs[:, 0]
        arrays = pairs, np.array(self.scales, "f4"), np.array(self.normalized, "i8"), sources
        return tuple(to_device(array, self.device) for array in arrays)


def negatives(
    step: Step, shadows: Mapping[Req, Req], row_counts: list[int], states: Tensor
) -> Negatives | None:
    """For guided scoring: hold the shadows' rows of `states`, and pair them with the leaders'."""
    others, scales = None, np.ones(len(states), np.float32)
    for req, first, count in prompt_rows(step.reqs, row_counts):
        rows, offset = slice(first, first + count), req.extend_end - count - req.logprob_start_len
        if (shadow := req.ext.shadow) is not None:
            if shadow.held is None:
                scored = len(req.origin_input_ids) - req.logprob_start_len
                shadow.held = states.new_empty(scored, states.shape[1])
            shadow.held[offset : offset + count] = states[rows]
        elif req.ext.guided and is_scored(req):
            others = states.clone() if others is None else others
            others[rows] = shadows[req].ext.shadow.held[offset : offset + count]
            scales[rows] = req.ext.params.guidance_scale
    return None if others is None else Negatives(others, to_device(scales, states.device))
