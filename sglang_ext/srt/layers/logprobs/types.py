"""What the logprob reductions take and give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Beyond these, 1 / temperature leaves float32, and the distribution has long stopped changing.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30
# Stands for the logprob of a token that cannot occur, where 0 * inf would poison a sum.
FLOOR = -1e30
# The kernels sort up to the first k with one warp, and up to the second at all.
SHORT_K, MAX_KERNEL_K = 32, 1024


@dataclass(frozen=True)
class Head:
    """A head, whose logits are `softcap * tanh(scale * (x @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [V, H], without padding rows
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def columns(self, span: slice) -> "Head":
        """The head of a part of the vocabulary."""
        bias = None if self.bias is None else self.bias[span]
        return Head(self.weight[span], bias, self.scale, self.softcap)

    def with_factor(self, inverse: Tensor) -> tuple["Head", Tensor]:
        """Without a softcap, the scale moves into the rows' `inverse` temperatures."""
        if self.softcap is not None or self.scale == 1:
            return self, inverse
        return Head(self.weight, self.bias), inverse * self.scale


@dataclass(frozen=True)
class VocabShard:
    """This rank's place in a vocabulary that is split in equal, consecutive parts."""

    rank: int
    all_gather: Callable[[Tensor], Tensor]  # [...] -> [ranks, ...]


def own_ids(stored_size: int, vocab_size: int, shard: VocabShard | None) -> tuple[int, int]:
    """The first id of this rank's weight, and how many of its rows are not padding."""
    first = 0 if shard is None else shard.rank * stored_size
    return first, max(0, min(stored_size, vocab_size - first))


class Wanted(NamedTuple):
    """The optional parts of a result."""

    top_k: int = 0
    entropy: bool = False
    ranks: bool = False


class Logprobs(NamedTuple):
    """Scores of N rows. Values are float32 and ids int64; ties go to the lowest id."""

    logprobs: Tensor  # [N]
    argmax: Tensor  # [N]
    top_logprobs: Tensor  # [N, k], best first
    top_ids: Tensor  # [N, k]
    candidate_logprobs: Tensor | None  # [N, m]
    entropy: Tensor | None  # [N], in nats
    ranks: Tensor | None  # [N], 1 + the number of likelier tokens

    @classmethod
    def empty(
        cls, rows: int, wanted: Wanted, candidates: int | None, device: torch.device
    ) -> "Logprobs":
        def values(*shape: int) -> Tensor:
            return torch.empty(rows, *shape, dtype=torch.float32, device=device)

        def ids(*shape: int) -> Tensor:
            return torch.empty(rows, *shape, dtype=torch.int64, device=device)

        return cls(
            logprobs=values(),
            argmax=ids(),
            top_logprobs=values(wanted.top_k),
            top_ids=ids(wanted.top_k),
            candidate_logprobs=None if candidates is None else values(candidates),
            entropy=values() if wanted.entropy else None,
            ranks=ids() if wanted.ranks else None,
        )

    def rows(self, span: slice) -> "Logprobs":
        """A view of some rows."""
        return Logprobs._make(None if part is None else part[span] for part in self)


class Summary(NamedTuple):
    """Rows reduced over a vocabulary or a shard: `logprob = (logit - peak) * factor - log_sum`.

    The two terms stay apart because one float32 would round `log_sum` away under a large peak.
    """

    peak: Tensor  # [N]
    log_sum: Tensor  # [N]
    argmax: Tensor  # [N]
    top_logits: Tensor  # [N, k]
    top_ids: Tensor  # [N, k]
    entropy: Tensor | None  # [N]
    ahead: Tensor | None  # [N], tokens likelier than the target


class LogitRows(Protocol):
    """Rows of logits, held in memory or not."""

    @property
    def factor(self) -> Tensor:
        """[N] positive multipliers still to be applied to the logits."""

    def at(self, ids: Tensor) -> Tensor:
        """Logits of `ids` [N, m]; minus infinity for an id that is not here."""

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        """Reduce each row, given the logit [N, 1] of its target."""
