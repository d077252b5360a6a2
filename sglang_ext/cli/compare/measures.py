"""KL(reference || other) of each token, and the summary of a run."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
from torch import Tensor

from sglang_ext.cli.table import perplexity
from sglang_ext.heads import LoadedHead
from sglang_ext.srt.layers import fused_divergence

# A sum of float32 probabilities leaves so much in doubt.
_LEAST_REST = 1e-6


@dataclass(frozen=True, eq=False)
class Comparison:
    """An item's result, as it is written. Each array is [n]."""

    token_ids: np.ndarray
    kl: np.ndarray
    top1_agrees: np.ndarray
    reference_logprobs: np.ndarray
    other_logprobs: np.ndarray


def exact(rows: Tensor, head: LoadedHead, other_rows: Tensor, other: LoadedHead) -> np.ndarray:
    """Over the ids that both heads have: one may be padded further."""
    found = fused_divergence(
        other_rows, other.weight, rows, head.weight,
        logit_scale=other.logit_scale, softcap=other.softcap,
        teacher_logit_scale=head.logit_scale, teacher_softcap=head.softcap,
        vocab_size=min(len(head.weight), len(other.weight)),
    )  # fmt: skip
    return found.forward_kl.cpu().numpy()


def lower_bound(top: np.ndarray, others: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """From both models' logprobs [n, k] at the same ids. What is not `shared` joins the rest."""
    top, others = top.astype(np.float64), others.astype(np.float64)
    p, q = np.exp(top) * shared, np.exp(others) * shared
    rest_p, rest_q = (np.maximum(1 - probs.sum(1), _LEAST_REST) for probs in (p, q))
    kl = (p * (top - others)).sum(1) + rest_p * np.log(rest_p / rest_q)
    return kl.clip(0).astype(np.float32)


class Summary(NamedTuple):
    tokens: int
    kl: dict[str, float]
    top1_agreement: float
    perplexity: list[float]
    bound_k: int | None  # None if KL is exact
    skipped: int

    def as_json(self) -> str:
        fields = dict(zip(self._fields[:4], self, strict=False))
        return orjson.dumps(fields | {"exact": self.bound_k is None}).decode()

    def __str__(self) -> str:
        kind = "exact"
        if self.bound_k is not None:
            kind = f"a lower bound, from the reference's top {self.bound_k}"
        lines = [
            f"{self.tokens} tokens"
            + f", {self.skipped} rows skipped for errors" * (self.skipped > 0),
            f"KL(reference || other) in nats per token, {kind}:",
            "  mean {mean:.4g}, median {median:.4g}, 99th percentile {p99:.4g}, "
            "maximum {max:.4g}".format(**self.kl),
            f"top-1 agreement {self.top1_agreement:.2%}",
            "perplexity {:.3f} (reference), {:.3f} (other)".format(*self.perplexity),
        ]
        return "\n".join(lines)


class Totals:
    """Each token's KL waits in a file for the percentiles, so memory does not grow."""

    def __init__(self, stack: ExitStack) -> None:
        self.file: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.tokens = self.agreeing = self.skipped = 0
        self.logprobs = np.zeros(2)

    def add(self, results: Iterable[Comparison]) -> None:
        for result in results:
            self.file.write(result.kl.tobytes())
            self.tokens += len(result.kl)
            self.agreeing += int(result.top1_agrees.sum())
            both = result.reference_logprobs, result.other_logprobs
            self.logprobs += np.sum(both, 1, np.float64)

    def summary(self, bound_k: int | None) -> Summary:
        self.file.flush()
        kl = np.memmap(self.file, np.float32, "r+")
        figures = kl.mean(dtype=np.float64), *np.quantile(kl, [0.5, 0.99, 1], overwrite_input=True)
        return Summary(
            self.tokens,
            dict(zip(("mean", "median", "p99", "max"), map(float, figures), strict=True)),
            self.agreeing / self.tokens,
            [perplexity(total, self.tokens) for total in self.logprobs.tolist()],
            bound_k,
            self.skipped,
        )
