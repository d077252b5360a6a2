"""The results that a row can have in place of a whole `Score`."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Summary:
    """A score without its arrays."""

    sum_logprob: float
    num_tokens: int
    is_greedy: bool
    weight_version: str | None

    @classmethod
    def of(cls, result: dict[str, Any]) -> "Summary":
        facts = result["is_greedy"], result["weight_version"]
        return cls(result["sum_logprob"], len(result["logprobs"]), *facts)


@dataclass(frozen=True, eq=False)
class ChoiceScore:
    """Each array has an entry for each choice."""

    sum_logprobs: np.ndarray
    num_tokens: np.ndarray
    probs: np.ndarray
    best: int

    @classmethod
    def of(cls, result: dict[str, Any]) -> "ChoiceScore":
        sums = np.array([choice["sum_logprob"] for choice in result["choices"]])
        lengths = np.array([len(choice["logprobs"]) for choice in result["choices"]], np.int32)
        weights = np.exp(sums - sums.max())
        return cls(sums, lengths, weights / weights.sum(), int(sums.argmax()))


def token_count(result: Any) -> int:
    if isinstance(result, Summary):
        return result.num_tokens
    return int(result.num_tokens.sum()) if type(result) is ChoiceScore else len(result.token_ids)


def sums_of(result: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the summed logprob and the length of each text of a `Summary` or a `ChoiceScore`."""
    sums = result.sum_logprobs if type(result) is ChoiceScore else result.sum_logprob
    return np.atleast_1d(sums), np.atleast_1d(result.num_tokens)
