"""A score never uses keys and values from other weights, whatever became of the cache's flush."""

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import Req

_SALT = "\0weights"


class Weights:
    updates = 0
    cache_is_stale = False  # it may hold keys from before the last update

    def note(self, message: object) -> None:
        """Count a message to the scheduler, if it changes the weights."""
        name = type(message).__name__
        if ("UpdateWeight" in name or "WeightUpdate" in name) and "Version" not in name:
            self.updates, self.cache_is_stale = self.updates + 1, True
            if api.mm_schedule.embedding_cache is not None:  # what the old weights made of images
                api.mm_schedule.embedding_cache.clear()

    def before_match(self, req: Req) -> None:
        """Give a request that scores a part of the cache in which only these weights have run."""
        if req.kv.holds_kv:
            return
        req.ext_state.logprobs.weights = {self.updates}
        own, _, _ = (req.extra_key or "").partition(_SALT)
        req.extra_key = f"{own}{_SALT}{self.updates}" if self.cache_is_stale else own or None
