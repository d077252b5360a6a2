"""KL(reference || other) of each token, and the summary of a run."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from sglang_ext.cli.compare.models import Model
from sglang_ext.data.write.writer import Totals, perplexity
from sglang_ext.srt.layers import fused_divergence

# A sum of float32 probabilities leaves so much in doubt.
_LEAST_REST = 1e-6
_ZERO = np.zeros(1, np.float32)


@dataclass(frozen=True, eq=False)
class Comparison:
    """An item's result. Each array is [n]. The page shows the two `scores`, if a run has them."""

    token_ids: np.ndarray
    kl: np.ndarray
    top1_agrees: np.ndarray
    reference_logprobs: np.ndarray
    other_logprobs: np.ndarray
    scores: tuple[Any, Any] = field(default=(None, None), metadata={"stored": False})


BLANK = Comparison(np.zeros(1, "i4"), _ZERO, _ZERO.astype(bool), _ZERO, _ZERO)


def compare(
    pairs: list[tuple[Any, Any]], reference: Model, other: Model, k: int
) -> list[Comparison]:
    """Return a comparison of each pair of scores: exact with both heads, else from the top k."""

    def joined(side: int, name: str) -> np.ndarray:
        return np.concatenate([getattr(pair[side], name) for pair in pairs])

    if not pairs:
        return []
    if (p := reference.head) and (q := other.head):
        kl = fused_divergence(
            other.rows(joined(1, "hidden_states")),
            q.weight,
            reference.rows(joined(0, "hidden_states")),
            p.weight,
            bias=q.bias,
            logit_scale=q.logit_scale,
            softcap=q.softcap,
            teacher_bias=p.bias,
            teacher_logit_scale=p.logit_scale,
            teacher_softcap=p.softcap,
            vocab_size=min(len(p.weight), len(q.weight)),  # one may be padded further
        ).forward_kl.numpy(force=True)
    else:
        top, ids = (joined(0, name)[:, :k] for name in ("top_logprobs", "top_ids"))
        kl = lower_bound(top, joined(1, "candidate_logprobs"), ids < other.vocab_size)
    each = np.split(kl, np.cumsum([len(a.token_ids) for a, _ in pairs])[:-1])
    return [
        Comparison(
            a.token_ids, own, a.top_ids[:, 0] == b.top_ids[:, 0], a.logprobs, b.logprobs, (a, b)
        )
        for (a, b), own in zip(pairs, each, strict=True)
    ]


def lower_bound(top: np.ndarray, others: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Return a bound from both models' logprobs [n, k]. Ids that are not `shared` join the rest."""
    top, others = top.astype(np.float64), others.astype(np.float64)
    p, q = np.exp(top) * shared, np.exp(others) * shared
    rest_p, rest_q = (np.maximum(1 - probs.sum(1), _LEAST_REST) for probs in (p, q))
    kl = (p * (top - others)).sum(1) + rest_p * np.log(rest_p / rest_q)
    return kl.clip(0).astype(np.float32)


class KlTotals(Totals):
    """Each token's KL waits in a file for the percentiles, so memory does not grow."""

    bound: int | None = None  # the k of a lower bound, or None if the KL is exact

    def __init__(self, stack: ExitStack) -> None:
        self.file: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.agreeing, self.logprobs = 0, np.zeros(2)

    def add(self, results: list[Comparison]) -> None:
        for result in results:
            self.file.write(result.kl.astype(np.float32).tobytes())
            self.agreeing += int(result.top1_agrees.sum())
            both = result.reference_logprobs, result.other_logprobs
            self.logprobs += np.sum(both, 1, np.float64)

    def finish(self) -> None:
        if not self.tokens:
            raise ValueError("no row could be scored")
        self.file.flush()
        kl = np.memmap(self.file, np.float32, "r+")
        figures = kl.mean(dtype=np.float64), *np.quantile(kl, [0.5, 0.99, 1], overwrite_input=True)
        self.summary: dict[str, Any] = {
            "tokens": self.tokens,
            "kl": dict(zip(("mean", "median", "p99", "max"), map(float, figures), strict=True)),
            "top1_agreement": self.agreeing / self.tokens,
            "perplexity": [perplexity(total, self.tokens) for total in self.logprobs.tolist()],
            "exact": self.bound is None,
        }

    def as_json(self) -> str:
        return orjson.dumps(self.summary).decode()

    def __str__(self) -> str:
        kind = f"a lower bound, from the reference's top {self.bound}" if self.bound else "exact"
        skipped = f", {self.skipped} rows skipped {self.why}" if self.skipped else ""
        return (
            "{tokens} tokens{skipped}\n"
            "KL(reference || other) in nats per token, {kind}:\n"
            "  mean {kl[mean]:.4g}, median {kl[median]:.4g}, 99th percentile {kl[p99]:.4g}, "
            "maximum {kl[max]:.4g}\n"
            "top-1 agreement {top1_agreement:.2%}\n"
            "perplexity {perplexity[0]:.3f} (reference), {perplexity[1]:.3f} (other)"
        ).format(skipped=skipped, kind=kind, **self.summary)
