"""`compare --html`: each token coloured by its KL, with both models' alternatives on hover."""

from bisect import bisect

import numpy as np

from sglang_ext.cli.compare.kl import Comparison
from sglang_ext.data.write.html import DARKEST, Page

ALTERNATIVES = 5
# Where each shade begins. Three shades make a factor of ten.
_STEPS = [10 ** (shade / 3 - 3) for shade in range(DARKEST)]


class KlPage(Page):
    subject, measure = "Divergence on", "KL in nats, from"
    legend = ((0, "0"), *((shade + 1, f"{_STEPS[shade]:g}") for shade in range(0, DARKEST, 3)))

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
