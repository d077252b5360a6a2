"""Scoring and generation take turns. SGLang always prefills first, and scoring only prefills."""

from sglang_ext.srt.compat.api import ScheduleBatch

# The steps that generation gets after each batch with scored items. All ranks count alike.
_STEPS = 4


class Fairness:
    def __init__(self) -> None:
        self.scored_at = -_STEPS - 1

    def may_score(self, step: int, running: ScheduleBatch | None) -> bool:
        if 0 < step - self.scored_at <= _STEPS and running is not None:
            reqs = running.reqs
            return not any(r.sampling_params.max_new_tokens and not r.finished() for r in reqs)
        return True
