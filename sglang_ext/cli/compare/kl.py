"""KL(reference || other) of each token, and the summary of a run."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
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

    def at(self, position: int) -> "Comparison":
        """Return a copy that holds one token."""

        def cut(result: Any) -> Any:
            arrays = (x for x in vars(result).items() if isinstance(x[1], np.ndarray))
            return replace(result, **{name: array[[position]] for name, array in arrays})

        return replace(cut(self), scores=tuple(score and cut(score) for score in self.scores))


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


class ItemMean:
    """A mean over tokens. Those of one item are not independent, so its error counts items."""

    def __init__(self) -> None:
        self.items, self.sums, self.products = 0, np.zeros(2), np.zeros((2, 2))

    def add(self, values: np.ndarray) -> None:
        own = np.array([values.sum(dtype=np.float64), len(values)])
        self.items += 1
        self.sums += own
        self.products += np.outer(own, own)

    def figures(self) -> dict[str, float | None]:
        total, tokens = self.sums.tolist()
        weights = np.array([1, -total / tokens])  # give an item's sum, less its share of the total
        spread = max(0.0, float(weights @ self.products @ weights))
        error = (spread * self.items / (self.items - 1)) ** 0.5 / tokens if self.items > 1 else None
        return {"mean": total / tokens, "stderr": error}


class KlTotals(Totals):
    """Each token's KL waits in a file for the percentiles, so memory does not grow."""

    bound: int | None = None  # the k of a lower bound, or None if the KL is exact

    def __init__(self, stack: ExitStack) -> None:
        self.file: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.agreeing, self.logprobs, self.delta_p = 0, np.zeros(2), np.zeros(2)
        self.kl, self.log_ratio = ItemMean(), ItemMean()

    def add(self, results: list[Comparison]) -> None:
        for result in results:
            self.file.write(result.kl.astype(np.float32).tobytes())
            self.agreeing += int(result.top1_agrees.sum())
            both = np.array([result.reference_logprobs, result.other_logprobs], np.float64)
            change = np.exp(both[1]) - np.exp(both[0])
            self.logprobs += both.sum(1)
            self.delta_p += change.sum(), change @ change
            self.kl.add(result.kl)
            self.log_ratio.add(both[0] - both[1])

    def finish(self) -> None:
        if not self.tokens:
            raise ValueError("no row could be scored")
        self.file.flush()
        kl = np.memmap(self.file, np.float32, "r+")
        quantiles = np.quantile(kl, [0.5, 0.99, 1], overwrite_input=True).tolist()
        change, squares = (self.delta_p / self.tokens).tolist()
        self.summary: dict[str, Any] = {
            "tokens": self.tokens,
            "kl": self.kl.figures() | dict(zip(("median", "p99", "max"), quantiles, strict=True)),
            "top1_agreement": self.agreeing / self.tokens,
            "perplexity": [perplexity(total, self.tokens) for total in self.logprobs.tolist()],
            "log_perplexity_ratio": self.log_ratio.figures(),
            "delta_p": {"mean": change, "rms": squares**0.5},
            "exact": self.bound is None,
        }

    def as_json(self) -> str:
        return orjson.dumps(self.summary).decode()

    def __str__(self) -> str:
        kind = f"a lower bound, from the reference's top {self.bound}" if self.bound else "exact"
        skipped = f", {self.skipped} rows skipped {self.why}" if self.skipped else ""
        kl, ratio = self.summary["kl"], self.summary["log_perplexity_ratio"]
        factor = perplexity(-ratio["mean"], 1)
        return (
            "{tokens} tokens{skipped}\n"
            "KL(reference || other) in nats per token, {kind}:\n"
            "  mean {mean}, median {kl[median]:.4g}, 99th percentile {kl[p99]:.4g}, "
            "maximum {kl[max]:.4g}\n"
            "top-1 agreement {top1_agreement:.2%}\n"
            "perplexity {perplexity[0]:.3f} (reference), {perplexity[1]:.3f} (other), "
            "ratio {ratio}\n"
            "change of the right token's probability: mean {delta_p[mean]:+.2%}, "
            "RMS {delta_p[rms]:.2%}"
        ).format(
            mean=_with_error(kl["mean"], kl["stderr"]),
            ratio=_with_error(factor, ratio["stderr"] and factor * ratio["stderr"]),
            skipped=skipped,
            kind=kind,
            **self.summary,
        )


def _with_error(value: float, error: float | None) -> str:
    return f"{value:.4g}" if error is None else f"{value:.4g} ± {error:.2g}"
