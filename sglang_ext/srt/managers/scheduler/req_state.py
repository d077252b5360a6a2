"""What we keep on a request in the scheduler, as `req.ext_state`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sglang_ext.srt.compat.api import Req, ScheduleBatch
from sglang_ext.srt.layers.remasking import Settings
from sglang_ext.srt.layers.thinking import LoopWatch
from sglang_ext.srt.managers import io_struct
from sglang_ext.srt.managers.io_struct import ExtRequest, ExtResult, LogprobRequest

Store = Callable[[dict[str, Tensor]], None]


class Result(NamedTuple):
    """What a step computed on the device, and what hands the host's copies to their requests."""

    store: Store
    tensors: dict[str, Tensor]


@dataclass
class PromptScores:
    """Arrays over the scored prompt tokens, filled by position as chunks arrive."""

    first_id: int
    positions: np.ndarray  # of the rows that score, each just before its token
    token_ids: np.ndarray
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    filled: int = 0
    packed: bool = False


@dataclass(slots=True)
class OutputRecords:
    """One record per output token (see `layers.logprobs.record_layout`), less those sent."""

    record_bytes: int
    data: bytearray = field(default_factory=bytearray)
    sent: int = 0

    def write(self, position: int, records: bytes) -> None:
        """Store by position, before SGLang commits the tokens.

        Whatever it then drops (rejected drafts, a retracted step, a middle chunk's token) lies
        beyond the output's end, and is overwritten or never sent.
        """
        if position >= self.sent:
            self.data[(position - self.sent) * self.record_bytes :] = records

    def take(self, stop: int) -> bytes:
        size = max(0, stop - self.sent) * self.record_bytes
        records = bytes(self.data[:size])
        del self.data[:size]
        self.sent += len(records) // self.record_bytes
        return records


@dataclass
class LogprobState:
    """Set at admission on each request whose prompt logprobs are ours, and never SGLang's."""

    asked: LogprobRequest
    start: int = -1  # the first position whose row is wanted, until the prompt is scored
    prompt: PromptScores | None = None
    # Their labels when its prefix was matched and when each chunk ran, and SGLang's last version.
    weights: set[str] = field(default_factory=set)
    weight_version: str | None = None
    output: OutputRecords | None = None  # None unless we compute the output's logprobs too


@dataclass
class Shadow:
    """Marks the unconditional half of a guided pair, which the client never sees."""

    # What its prefill leaves for the leader's: the last logits, or for scoring, the hidden rows.
    held: Tensor | None = None


@dataclass
class Trace:
    """A diffusion request's settings, and the step that fixed each of its output tokens."""

    settings: Settings
    returned: bool
    steps: list[int] = field(default_factory=list)
    sent: int = 0


@dataclass
class ExtState:
    asked: ExtRequest
    refusal: str | None = None  # why the request cannot be served
    logprobs: LogprobState | None = None
    shared: int = 0  # leading tokens that other requests are likely to have too
    guided: bool = False
    shadow: Shadow | None = None
    trace: Trace | None = None
    denoising: bool = False  # it holds a slot on the canvas
    loops: LoopWatch | None = None
    has_new_slot: bool = False  # it decodes next, in a slot that no prefill here has started
    awaited: bool = False  # the tokenizer manager has yet to learn that we took its message

    @property
    def is_item(self) -> bool:
        """Whether it is an item of a scoring call, which only prefills."""
        return self.asked.logprobs is not None and self.asked.logprobs.item is not None

    def take_result(self, output: Sequence[int], sent_tokens: int) -> ExtResult | None:
        """Return what goes out with the output tokens up to `sent_tokens`."""
        prompt = records = steps = None
        if (logprobs := self.logprobs) is not None:
            if (scores := logprobs.prompt) is not None and scores.filled == len(scores.positions):
                arrays = scores.arrays | {"token_ids": scores.token_ids}
                version = logprobs.weight_version if len(logprobs.weights) == 1 else None
                facts = version, max(logprobs.weights), scores.packed
                prompt = io_struct.PromptResult(scores.first_id, arrays, *facts)
                logprobs.prompt = None
            if logprobs.output is not None:
                records = logprobs.output.take(sent_tokens)
        if (trace := self.trace) is not None and trace.returned:
            steps, trace.sent = trace.steps[trace.sent : sent_tokens], sent_tokens
        budgeted = self.asked.budget is not None
        if not (self.awaited or budgeted) and (prompt, records, steps) == (None, None, None):
            return None
        self.awaited = False
        closes = self.loops.replay(output, sent_tokens)[1] if self.loops else None
        return ExtResult(prompt, records, steps, budgeted, closes)


def logprobs_of(req: Req) -> LogprobState | None:
    return req.ext_state and req.ext_state.logprobs


def is_shadow(req: Req) -> bool:
    return req.ext_state is not None and req.ext_state.shadow is not None


def wanted_from(req: Req) -> int:
    """Return the first position whose row we still want, or -1. An abort may replace the prompt."""
    logprobs = logprobs_of(req)
    return -1 if logprobs is None or (req.to_finish and not is_shadow(req)) else logprobs.start


def pack_of(req: Req) -> io_struct.PackLayout | None:
    """Return the request's layout, if it is a pack that has yet to be scored."""
    item = req.ext_state.logprobs.asked.item if wanted_from(req) >= 0 else None
    return None if item is None else item.pack


class PromptRows(NamedTuple):
    """A request's consecutive rows among a prefill's pruned states."""

    req: Req
    first_row: int
    first_position: int
    size: int


def prompt_rows(batch: ScheduleBatch) -> list[PromptRows]:
    """Return the rows that we score. A request that has none still has one row, for sampling."""
    found, first_row = [], 0
    lengths = zip(batch.reqs, batch.extend_lens, batch.extend_logprob_start_lens, strict=False)
    for req, length, skipped in lengths:
        if (size := length - skipped) > 0 and wanted_from(req) >= 0:
            found.append(PromptRows(req, first_row, req.extend_end - size, size))
        first_row += max(size, 1)
    return found
