"""What crosses ZMQ: our request to the scheduler, and our result from it.

SGLang's messages take no new fields. So the request rides as one text in the tokenized request's
`custom_params`, and the result as one entry of `customized_info`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from sglang_ext.api.params import DEFAULTS
from sglang_ext.srt.layers.thinking import Rules

REQUEST_KEY, RESULT_KEY = "_ext_request", "_ext_result"
PACK_LIMITS_KEY = "sglang_ext_packs"  # in a scheduler's internal state


class Struct(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class PackLayout(Struct, frozen=True):
    """How many items lie in one prompt. The arrays are int32."""

    root: int  # the tokens that all items begin with, which may come from the prefix cache
    depths: bytes  # each token's position in its items
    ends: bytes  # each token is seen by itself, and by those after it up to here
    targets: bytes  # the scored tokens
    negatives: bytes = b""  # under guidance: for each, its position after the negative context
    scale: float = 1.0


class PackLimits(NamedTuple):
    """How a scheduler can compute several items together."""

    tokens: int = 0  # of a pack, or 0 where it serves none
    longest: int = 0  # of an item
    has_cache: bool = False  # a pack's root may come from the prefix cache
    states: int = 0  # how many Mamba states the prefix cache and the running requests share
    state_step: int = 1  # the cache holds a state only at a multiple of this length


class ScoredItem(Struct, frozen=True):
    """An item of a scoring call, or a pack. An item's last token is never fed to the model."""

    last_token: int
    length: int  # of the prompt that is fed
    candidate_ids: bytes | None = None  # int32, equally many for each scored token
    positions: bytes | None = None  # int32, of the scored tokens. None is all after `start`.
    pack: PackLayout | None = None


class Mailbox(NamedTuple):
    """Where a request's hidden states go: a socket's path, and their label."""

    address: str
    ticket: str


class CandidateRows(Struct, frozen=True):
    """A generation request's candidates for each position."""

    field: str  # the one that asked for them
    count: int  # one for each scored token
    ids: bytes  # int32, padded to one length
    is_sglangs: bool  # it has them too, and can score them where we cannot


class LogprobRequest(Struct, frozen=True):
    start: int = -1  # SGLang's `logprob_start_len`
    top_k: int = 0
    candidate_ids: list[int] = msgspec.field(default_factory=list)
    as_arrays: bool = False
    prompt_temperature: float = 1.0
    entropy: bool = False
    ranks: bool = False
    item: ScoredItem | None = None
    hidden_states: Mailbox | None = None
    rows: CandidateRows | None = None
    vllm_top_k: int | None = None  # for the prompt alone, with ranks

    @property
    def only_ours(self) -> str | None:
        """The name of what it asks for that SGLang's own logprobs lack."""
        uses = {
            "logprob_arrays and scoring": self.as_arrays,
            "prompt_logprobs": self.vllm_top_k is not None,
            "prompt_temperature": self.prompt_temperature != 1,
        }
        if self.rows is not None:
            uses[self.rows.field] = not self.rows.is_sglangs
        return next((name for name, used in uses.items() if used), None)


class GuidanceRequest(Struct, frozen=True):
    scale: float
    negative_ids: list[int]


class BudgetRequest(Struct, frozen=True):
    """The fields of `layers.thinking.Rules`, and the `State` that the prompt leaves."""

    budget: int
    start: Sequence[int]
    ends: Sequence[Sequence[int]]
    close: Sequence[int]
    state: tuple[int, int, int, int]
    key: str  # the one that asked for it
    loop_repeats: int = 0
    optional: bool = False  # where it cannot be enforced, the request is served without it

    def rules(self) -> Rules:
        return Rules(self.budget, self.start, self.ends, self.close)


class RemaskingRequest(Struct, frozen=True):
    first_key: str = ""  # of those that the user gave, which a server that does not remask names
    strategy: str = DEFAULTS.remasking_strategy
    steps: int | None = None
    dynamic_threshold: float = DEFAULTS.dynamic_threshold
    eb_threshold: float = DEFAULTS.eb_threshold
    block_length: int | None = None
    return_steps: bool = False


class ExtRequest(Struct, frozen=True):
    """What a request asks of us, checked. A part is None if it does not use that feature."""

    had_custom_params: bool = False
    logprobs: LogprobRequest | None = None  # None too where only SGLang can compute them
    guidance: GuidanceRequest | None = None
    budget: BudgetRequest | None = None
    remasking: RemaskingRequest | None = None

    @property
    def needs_plugin(self) -> bool:
        """Whether a scheduler without the plugin would give a wrong reply."""
        ours, budget = self.logprobs and self.logprobs.only_ours, self.budget
        return bool(ours or self.guidance or self.remasking or (budget and not budget.optional))

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "ExtRequest":
        return msgspec.json.decode(text, type=cls)


class PromptResult(NamedTuple):
    first_id: int  # the token before the scored ones
    arrays: dict[str, np.ndarray]
    weight_version: str | None  # None if the weights changed between two of its chunks
    weights: str  # their `Label`
    packed: bool  # whether it ran as a pack


class ExtResult(NamedTuple):
    """What is new for a request since its last output. Its first output always has one."""

    prompt: PromptResult | None
    records: bytes | None  # see `layers.logprobs.record_layout`
    unmask_steps: list[int] | None
    budgeted: bool
    closes: int | None  # the forced ones so far, where only the scheduler can count them
