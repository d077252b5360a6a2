"""The arguments and results of the logprob functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Beyond these, 1 / temperature leaves float32, and the distribution has long stopped changing.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-30, 1e30
# Stands for the logprob of a token that cannot occur, where 0 * inf would poison a sum.
FLOOR = -1e30
# One warp sorts a top k up to SHORT_K. Beyond MAX_KERNEL_K, the PyTorch twin takes over.
SHORT_K, MAX_KERNEL_K = 32, 1024

# Writes the gradients of some columns' dots at the left of a chunk [N, more than those columns].
Fill = Callable[[slice, Tensor], None]


@dataclass(frozen=True)
class Head:
    """A head, whose logits are `softcap * tanh(scale * (x @ weight.T + bias) / softcap)`."""

    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def columns(self, span: slice) -> "Head":
        """Return the head of a part of the vocabulary."""
        bias = None if self.bias is None else self.bias[span]
        return Head(self.weight[span], bias, self.scale, self.softcap)


class Side(NamedTuple):
    """Hidden rows under a head, whose logits are multiplied by `factor` before the softmax."""

    hidden: Tensor  # [N, H]
    head: Head
    factor: Tensor  # [N]

    @classmethod
    def of(cls, hidden: Tensor, head: Head, inverse: Tensor) -> "Side":
        """Without a softcap, the head's scale moves into the rows' `inverse` temperatures."""
        if head.softcap is not None or head.scale == 1:
            return Side(hidden, head, inverse)
        return Side(hidden, Head(head.weight, head.bias), inverse * head.scale)

    def rows(self, span: slice) -> "Side":
        return Side(self.hidden[span], self.head, self.factor[span])

    def columns(self, span: slice) -> "Side":
        return Side(self.hidden, self.head.columns(span), self.factor)


@dataclass(frozen=True)
class VocabShard:
    """This rank's place in a vocabulary that is split in equal, consecutive parts."""

    rank: int
    all_gather: Callable[[Tensor], Tensor]  # [...] -> [ranks, ...]


class Wanted(NamedTuple):
    """The optional parts of a result."""

    top_k: int = 0
    entropy: bool = False
    ranks: bool = False


class Call(NamedTuple):
    """The checked arguments of a function of a head. Only the first side gets gradients."""

    sides: list[Side]  # one, or a student and its teacher
    vocab_size: int
    shard: VocabShard | None
    ids: Tensor | None = None  # [N, 1 + m]: the target, then the candidates
    wanted: Wanted = Wanted()

    def own_ids(self) -> tuple[int, int]:
        """Return the first id of this rank's weight, and how many of its rows are not padding."""
        stored_size = len(self.sides[0].head.weight)
        first = 0 if self.shard is None else self.shard.rank * stored_size
        return first, max(0, min(stored_size, self.vocab_size - first))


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
        values = partial(torch.empty, rows, dtype=torch.float32, device=device)
        ids = partial(torch.empty, rows, dtype=torch.int64, device=device)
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
        """Return a view of some rows."""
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
        """The positive multipliers [N] that the logits have yet to get."""

    def at(self, ids: Tensor) -> Tensor:
        """Return the logits of `ids` [N, m]: minus infinity for an id outside these rows."""

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        """Reduce each row, given the logit [N, 1] of its target."""
