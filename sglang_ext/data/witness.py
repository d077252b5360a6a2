"""One column never holds two models' results. A model's name does not tell, but its logprobs do."""

import asyncio
import itertools
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.api.weights import Label
from sglang_ext.api.wire import LOWEST
from sglang_ext.client.client import Client
from sglang_ext.client.windows import Send
from sglang_ext.data.results import sums_of
from sglang_ext.data.rows import Fields, Row

_ROWS, _CHEAP_TOKENS = 8, 4096
# Where several servers have answered, so many checks are sent, for a router to spread.
_CHECKS = 4
_ADVICE = "score into a new output, or give --any-model to mix the two"


class Known(NamedTuple):
    row: str
    item: Fields
    token_ids: np.ndarray | None  # None for a result without arrays
    logprobs: np.ndarray  # of each token, or else summed over each of the `lengths`
    lengths: np.ndarray
    weight_version: str | None


class Witness:
    """Scores a few rows again whenever replies come from weights that it has not checked.

    `kept` are rows of an earlier run, whose results hold their logprobs under `array`.
    """

    def __init__(self, kept: Sequence[Row] = (), array: str = "logprobs") -> None:
        self.known, self.lock = _known(kept, array), asyncio.Lock()
        self.checked: set[str] | None = None

    async def check(self, rows: Sequence[Row], client: Client, send: Send, fields: Fields) -> None:
        """Raise RuntimeError unless the rows' results are from the model of all earlier ones."""
        async with self.lock:
            seen, model = set(client.weights), client.model or {}
            if seen:
                model.setdefault("weights", sorted(seen))  # so the run's record has them
            check_labels(model, seen)
            if not self.known:
                found = _known(
                    [*rows[: _ROWS // 2], *rows[_ROWS // 2 :][-_ROWS // 2 :]], "logprobs"
                )
                found.sort(key=lambda each: each.lengths.sum())
                self.known = found[:1] + [x for x in found[1:] if x.lengths.sum() <= _CHEAP_TOKENS]
                self.checked = seen if len(seen) < 2 else None
            for _ in range(0 if seen == self.checked else _CHECKS if len(seen) > 1 else 1):
                salted = fields | {"cache_salt": uuid.uuid4().hex}
                results = await send([each.item for each in self.known], salted)
                for each, result in zip(self.known, results, strict=True):
                    if not _agrees(each, result, model, fields):
                        raise RuntimeError(
                            f"{each.row} now gets another result than before, so the model's "
                            f"weights or the way of scoring have changed: {_ADVICE}"
                        )
            self.checked = seen


def check_labels(model: dict[str, Any], labels: Iterable[str]) -> None:
    """In half precision a result depends on its batch, which hides a small step of training."""
    pairs = itertools.combinations(map(Label.of, {*model.get("weights", ()), *labels}), 2)
    if not _is_exact(model) and any(itertools.starmap(Label.differs, pairs)):
        raise RuntimeError(f"the earlier results are from other weights: {_ADVICE}")


def _known(rows: Sequence[Row], array: str) -> list[Known]:
    def known(row: Row, name: str, result: Any) -> Known:
        ids, version = (vars(result).get(key) for key in ("token_ids", "weight_version"))
        if ids is None:
            return Known(row.name, row.items[name], ids, *sums_of(result), version)
        ones = np.ones(len(ids), int)
        return Known(row.name, row.items[name], ids, getattr(result, array), ones, version)

    return [known(row, *each) for row in rows for each in row.results.items()]


def _is_exact(model: dict[str, Any]) -> bool:
    return model["dtype"] == "float32" and not model["quantization"]


def _agrees(known: Known, now: Fields, model: dict[str, Any], fields: Fields) -> bool:
    if "error" in now or known.lengths.sum() != len(now["logprobs"]):
        return False
    if known.token_ids is not None and not np.array_equal(known.token_ids, now["token_ids"]):
        return False
    # A low temperature and guidance both magnify the rounding of the logits.
    gain = max(1, 1 / fields["temperature"]) * max(1, 2 * fields["guidance_scale"] - 1)
    sums = np.add.reduceat(now["logprobs"], known.lengths.cumsum() - known.lengths, dtype="f8")
    gaps = np.abs(known.logprobs - sums.clip(LOWEST)) / gain / np.sqrt(known.lengths)
    if _is_exact(model):
        return bool(gaps.max() <= 2e-3)
    is_labelled_alike = known.weight_version in (None, now["weight_version"])
    return is_labelled_alike and bool(gaps.mean() <= 0.1 + 0.4 / np.sqrt(len(gaps)))
