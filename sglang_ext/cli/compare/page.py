"""`compare --html`: each token coloured by its KL, with both models' alternatives on hover."""

from bisect import bisect
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sglang_ext.cli.page import DARKEST, Page
from sglang_ext.client import Score

ALTERNATIVES = 5
# Where each shade begins. Three shades make a factor of ten.
_STEPS = [10 ** (shade / 3 - 3) for shade in range(DARKEST)]


@dataclass(frozen=True, eq=False)
class Compared(Score):
    """The reference's scores, and what the page shows beside them."""

    other: Score = field(kw_only=True)
    kl: np.ndarray = field(kw_only=True)


class KlPage(Page):
    subject, measure = "Divergence on", "KL in nats, from"
    legend = ((0, "0"), *((shade + 1, f"{_STEPS[shade]:g}") for shade in range(0, DARKEST, 3)))

    def alternatives(self, result: Any) -> list[np.ndarray]:
        return [score.top_ids[:, :ALTERNATIVES] for score in (result, result.other)]

    def figure(self, result: Any) -> str:
        return f"mean KL {result.kl.mean():.3g}"

    def shade(self, result: Any, positions: range) -> int:
        return bisect(_STEPS, sum(float(result.kl[position]) for position in positions))

    def note(self, result: Any, position: int) -> str:
        rows = [f"KL {result.kl[position]:.3g}"]
        for name, score in ("reference", result), ("other", result.other):
            top = score.top_ids[position, :ALTERNATIVES], score.top_logprobs[position]
            own = self.row(score.token_ids[position], score.logprobs[position])
            rows += [f"{name}:", own, "likeliest:", *map(self.row, *top)]
        return "\n".join(rows)
