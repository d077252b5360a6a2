"""What we keep on a request in the tokenizer manager."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from fastapi import Request
from msgspec.structs import replace

from sglang_ext.api.params import DEFAULTS, Params
from sglang_ext.srt.compat.api import ReqState
from sglang_ext.srt.layers.thinking import State
from sglang_ext.srt.managers.io_struct import ExtRequest, ExtResult, PromptResult
from sglang_ext.srt.managers.tokenizer.spelling import Offsets


class _Private:
    """SGLang pickles requests into its dumps, which must open without the plugin."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def __deepcopy__(self, _: object) -> Self:
        return self


class Listed(NamedTuple):
    """Candidates for each position, as a field of `/generate` gave them."""

    field: str
    lists: Any


class Rows(NamedTuple):
    """Candidates for each position, checked and padded."""

    field: str
    ids: np.ndarray  # [scored tokens, the longest list]
    lengths: np.ndarray
    is_sglangs: bool


@dataclass
class VllmPrompts:
    """Takes the scores of the prompts, for a route that was asked for `prompt_logprobs`."""

    top_k: int = 0
    arrays: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # by request id
    choices: list[dict[str, np.ndarray] | None] = field(default_factory=list)


@dataclass(slots=True)
class RouteInfo(_Private):
    """What the route knows of a request, as `obj.ext_route`."""

    openai: bool = False  # its reply is built from SGLang's lists, and cannot hold numpy
    has_meta_info: bool = True
    in_pieces: bool = False  # its reply may hold lazy lists
    echoes: bool = False
    hides_top: bool = False  # the echo was asked for no alternatives
    completes: bool = False  # it came by `/v1/completions`
    chat: Any = None  # the route's own request, if it takes messages
    budget_tokens: int | None = None  # Anthropic's
    closes: dict[int, int] | None = None  # takes each choice's `thinking_forced`, for the route
    vllm: VllmPrompts | None = None
    candidates: Listed | None = None
    keys: dict[str, Any] | None = None  # from the body of a request to `/v1/responses`


NO_ROUTE = RouteInfo()


def route_of(connection: Request | None) -> RouteInfo:
    """Return the one record that a connection's hooks fill in."""
    if (state := getattr(connection, "state", None)) is None:
        return RouteInfo()
    if not hasattr(state, "ext_route"):
        state.ext_route = RouteInfo()
    return state.ext_route


@dataclass(frozen=True, slots=True)
class ParsedKeys(_Private):
    """The request's keys, and what the scheduler was sent, as `obj.ext_keys`."""

    params: Params = DEFAULTS
    message: ExtRequest = field(default_factory=ExtRequest)
    rows: Rows | None = None


NO_KEYS = ParsedKeys()


@dataclass(slots=True)
class ScoredPrompt(_Private):
    """A prompt of a scoring call, as `obj.ext_prompt`. The hooks send it and fill in its result."""

    ids: np.ndarray
    message: Any  # an `ExtRequest` that has `logprobs`
    # With images: the request's fields, and what takes the ids and media of SGLang's processor.
    image_fields: dict[str, Any] | None = None
    expand: Callable[["ScoredPrompt", list[int], Any], None] | None = None
    result: PromptResult | None = None

    def ask(self, **changes: Any) -> None:
        """Change fields of the message's `LogprobRequest`."""
        self.message = replace(self.message, logprobs=replace(self.message.logprobs, **changes))


@dataclass
class Received:
    """The results so far, as `state.ext_received`."""

    prompt: PromptResult | None = None
    records: bytearray | None = None  # None where SGLang computes the output logprobs
    listed: bool = False  # whether SGLang's lists hold the prompt
    prompt_reply: dict[str, object] = field(default_factory=dict)
    unmask_steps: list[int] | None = None  # None unless the request asked for them
    budget: State | None = None  # as the tokens so far leave it
    forced: int | None = None  # None unless the scheduler enforces a budget
    # On the OpenAI routes: how many entries of each side have their text, and where the next lies.
    spelled: dict[str, int] = field(default_factory=dict)
    offsets: Offsets | None = None

    def add(self, result: ExtResult) -> None:
        self.prompt = result.prompt or self.prompt
        if result.records is not None:
            self.records = self.records or bytearray()
            self.records += result.records
        if result.unmask_steps is not None:
            self.unmask_steps = self.unmask_steps or []
            self.unmask_steps += result.unmask_steps


def received(state: ReqState) -> Received:
    if not hasattr(state, "ext_received"):
        state.ext_received = Received()
    return state.ext_received
