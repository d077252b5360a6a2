"""Two reasons for which a request waits for a later batch, though it would fit this one."""

from collections.abc import Hashable
from typing import Any

from sglang_ext.srt.compat.api import Req, ScheduleBatch

# The steps that generation gets after each batch with scored items. All ranks count alike.
_STEPS = 4
# Below this, computing a prefix again costs less than waiting for another batch.
MIN_SHARED_TOKENS = 16


class Fairness:
    """Scoring and generation take turns. SGLang prefills first, and scoring only prefills."""

    scored_at = -_STEPS - 1

    def may_score(self, step: int, running: ScheduleBatch | None) -> bool:
        if 0 < step - self.scored_at <= _STEPS and running is not None:
            reqs = running.reqs
            return not any(r.sampling_params.max_new_tokens and not r.finished() for r in reqs)
        return True


class SharedPrefixes:
    """Of the requests that share a prefix, all but the first wait until it is cached."""

    def __init__(self) -> None:
        self.owners: dict[Hashable, Req] = {}

    def must_wait(self, req: Req, cache: Any) -> bool:
        return bool(self.owners) and _key(req, cache, least=1) in self.owners

    def claim(self, req: Req, cache: Any) -> None:
        """`req` has just been admitted."""
        if (key := _key(req, cache, MIN_SHARED_TOKENS)) is not None:
            self.owners[key] = req

    def forget_done(self) -> None:
        if self.owners:
            self.owners = {
                key: req
                for key, req in self.owners.items()
                if not (req.output_ids or req.finished() or req.is_retracted)
            }


def _key(req: Req, cache: Any, least: int) -> Hashable:
    """Return a key for the request's shared prefix, if `least` of its tokens are not cached."""
    missing = req.ext_state.shared // cache.page_size * cache.page_size - req.prefix_len
    # A Mamba state is cached only where a request ends, not where the next one parts from it.
    if missing < least or cache.disable or cache.supports_mamba():
        return None
    return req.extra_key, req.cache_salt, req.origin_input_ids[: req.ext_state.shared].tobytes()
