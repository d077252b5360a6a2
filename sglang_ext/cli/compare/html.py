"""`compare --html`: each token coloured by its KL, with both models' alternatives on hover."""

import heapq
import itertools
import shutil
import tempfile
from bisect import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sglang_ext.cli.compare.kl import Comparison
from sglang_ext.data.rows import Row
from sglang_ext.data.write.html import DARKEST, Page
from sglang_ext.data.write.writer import Record

ALTERNATIVES = 5
# Where each shade begins. Three shades make a factor of ten.
_STEPS = [10 ** (shade / 3 - 3) for shade in range(DARKEST)]
_ITEM_BYTES, _WORST_PLACES, _CONTEXT_TOKENS = 18_000_000, 20, 16


class Place(NamedTuple):
    kl: float
    labels: list[str]
    context: list[int]
    token: Comparison  # of that one token


class KlPage(Page):
    """It begins with an overview of all items, so the items wait in a file until the end."""

    most_tokens, most_characters = 10_000, 20_000
    subject, measure = "Divergence on", "KL in nats, from"
    legend = ((0, "0"), *((shade + 1, f"{_STEPS[shade]:g}") for shade in range(0, DARKEST, 3)))

    def begin(self, record: Record) -> None:
        self.shown: int | None = None  # how many rows fit, once one has not
        self.page: Any = None  # the page itself, while `file` takes the items
        super().begin(record)
        self.page, self.file = self.file, self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.rows, self.bars, self.worst = 0, np.zeros(DARKEST + 1, int), list[Place]()

    def write(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.rows += 1
            for name, result in row.results.items():
                shades = np.searchsorted(_STEPS, result.kl, "right")
                self.bars += np.bincount(shades, minlength=len(self.bars))
                self._note_worst(result, self.labels(row, self.rows, name))
        # A call may hold far more than fits.
        for first in range(0, len(rows), 32):
            if self.shown is None:
                super().write(rows[first : first + 32])

    def finish(self) -> None:
        edges = [f"{step:.2g}" for step in _STEPS]
        between = (f"{low} to {high}" for low, high in itertools.pairwise(edges))
        names = f"under {edges[0]}", *between, f"{edges[-1]} or more"
        contexts = self.texts.of_rows(place.context for place in self.worst)
        places = [
            (kl, labels, context[-200:], next(self._spans(token, range(1))))
            for (kl, labels, _, token), context in zip(self.worst, contexts, strict=True)
        ]
        bars, shown = list(zip(names, self.bars.tolist(), strict=True)), self.shown
        counts = self.rows if shown is None else shown, self.rows
        items, self.file, self.page = self.file, self.page, None
        self._put("overview", str(self.totals), bars, places, *counts)
        items.seek(0)
        shutil.copyfileobj(items, self.file)
        super().finish()

    def _put(self, macro: str, *arguments: Any) -> None:
        if self.page is None:
            super()._put(macro, *arguments)
        elif self.shown is None:
            if self.file.tell() + len(text := self.rendered(macro, *arguments)) <= _ITEM_BYTES:
                self.file.write(text)
            else:
                self.shown = self.count - 1

    def _note_worst(self, result: Comparison, labels: list[str]) -> None:
        least = self.worst[-1].kl if len(self.worst) == _WORST_PLACES else -1
        score, above = result.scores[0], np.flatnonzero(result.kl > least)
        for at in above[np.argsort(result.kl[above])[-_WORST_PLACES:]].tolist():
            before = score.input_ids[: score.positions[at]] if score else result.token_ids[:at]
            context = before[-_CONTEXT_TOKENS:].tolist()
            self.worst.append(Place(float(result.kl[at]), labels, context, result.at(at)))
        self.worst = heapq.nlargest(_WORST_PLACES, self.worst, lambda place: place.kl)

    def alternatives(self, result: Comparison) -> list[np.ndarray]:
        return [score.top_ids[:, :ALTERNATIVES] for score in result.scores if score]

    def figure(self, result: Comparison) -> str:
        return f"mean KL {result.kl.mean():.3g}"

    def shade(self, result: Comparison, positions: range) -> int:
        return bisect(_STEPS, sum(float(result.kl[position]) for position in positions))

    def note(self, result: Comparison, position: int) -> str:
        lines = [f"KL {result.kl[position]:.3g}"]
        for name, score in zip(("reference", "other"), result.scores, strict=True):
            own = self.line(
                result.token_ids[position], getattr(result, f"{name}_logprobs")[position]
            )
            lines += [f"{name}:", own, *self.likeliest(score, position, ALTERNATIVES)]
        return "\n".join(lines)
