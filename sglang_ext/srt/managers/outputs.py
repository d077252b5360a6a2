"""Results on their way from the scheduler to the tokenizer manager, in `customized_info`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.tokenizer_manager import ReqState

from sglang_ext.srt.layers.thinking import Thought
from sglang_ext.srt.managers.state import LogprobState

KEY = "_ext_results"
_NO_LOGPROBS = LogprobState()


class Prompt(NamedTuple):
    first_id: int  # the token before the scored ones
    arrays: dict[str, np.ndarray]


class Parcel(NamedTuple):
    """What is new for a request since its last output."""

    prompt: Prompt | None
    records: bytes | None
    steps: list[int] | None


@dataclass
class Received:
    """What the tokenizer manager holds for a request, as `state.ext`."""

    prompt: Prompt | None = None
    records: bytearray | None = None  # None where SGLang computes the output logprobs
    listed: bool = False  # whether SGLang's lists hold the prompt
    prompt_reply: dict[str, object] = field(default_factory=dict)
    steps: list[int] | None = None  # None unless the request asked for its unmask steps
    thought: Thought | None = None  # a budget, as the tokens so far leave it
    forced: int = 0


def take_parcel(req: Req) -> Parcel | None:
    """Called for a request whose tokens are being sent."""
    if req.ext is None:
        return None
    ext, trace = req.ext.logprobs or _NO_LOGPROBS, req.ext.trace
    prompt = records = steps = None
    if ext.prompt is not None and ext.prompt.filled == ext.prompt.length:
        ids = ext.prompt.token_ids
        prompt, ext.prompt = Prompt(int(ids[0]), ext.prompt.arrays | {"token_ids": ids[1:]}), None
    if (output := ext.output) is not None:
        size = max(0, req.send_token_offset - output.sent) * output.record_bytes
        data = output.data
        records = bytes(data[:size])
        del data[:size]
        output.sent += len(records) // output.record_bytes
    if trace is not None and req.ext.params.return_unmask_steps:
        steps, trace.sent = trace.steps[trace.sent : req.send_token_offset], req.send_token_offset
    if (prompt, records, steps, req.ext.thought) == (None, None, None, None):
        return None
    return Parcel(prompt, records, steps)


def received(state: ReqState) -> Received:
    if not hasattr(state, "ext"):
        state.ext = Received()
    return state.ext


def put_parcel(state: ReqState, parcel: Parcel) -> None:
    held = received(state)
    held.prompt = parcel.prompt or held.prompt
    if parcel.records is not None:
        held.records = held.records or bytearray()
        held.records += parcel.records
    if parcel.steps is not None:
        held.steps = held.steps or []
        held.steps += parcel.steps
