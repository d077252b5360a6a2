"""An item's result. `Score` and `ARRAYS` list its fields for the server, clients and files."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sglang_ext.api.errors import Error


@dataclass(frozen=True, eq=False)
class Score:
    """The scores of an item's n continuation tokens. What was not asked for is None.

    An item with an `error` has no tokens, and NaN as its `sum_logprob`.
    """

    token_ids: np.ndarray
    logprobs: np.ndarray
    sum_logprob: float
    is_greedy: bool
    weight_version: str | None
    top_ids: np.ndarray | None = None
    top_logprobs: np.ndarray | None = None
    candidate_logprobs: np.ndarray | None = None
    entropy: np.ndarray | None = None
    ranks: np.ndarray | None = None
    input_ids: np.ndarray | None = None
    positions: np.ndarray | None = None
    hidden_states: np.ndarray | None = None
    error: Error | None = None


class Array(NamedTuple):
    dtype: type[np.generic]
    ndim: int
    option: str | None  # the field of a call that asks for it, or None if it is always there


# Each has a row for each scored token, except `input_ids`, which is the whole sequence.
ARRAYS = {
    "token_ids": Array(np.int32, 1, None),
    "logprobs": Array(np.float32, 1, None),
    "top_ids": Array(np.int32, 2, "top_k"),
    "top_logprobs": Array(np.float32, 2, "top_k"),
    "candidate_logprobs": Array(np.float32, 2, "candidate_ids"),
    "entropy": Array(np.float32, 1, "return_entropy"),
    "ranks": Array(np.int32, 1, "return_ranks"),
    "input_ids": Array(np.int32, 1, "return_input_ids"),
    "positions": Array(np.int32, 1, "return_input_ids"),
    "hidden_states": Array(np.float32, 2, "return_hidden_states"),
}
