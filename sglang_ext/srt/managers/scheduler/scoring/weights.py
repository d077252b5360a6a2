"""A score names its weights, and never uses keys and values from others."""

import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from sglang_ext.api.weights import Label
from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import Req

_SALT = "\0weights"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Weights:
    cache_is_stale = False  # it may hold keys from before the last update

    def __init__(self, config: Any) -> None:
        self.label = str(Label(_checksum(config), uuid.uuid4().hex[:12], "0"))

    def note(self, message: object) -> None:
        """Count a message to the scheduler, if it changes the weights."""
        name = type(message).__name__
        if ("UpdateWeight" in name or "WeightUpdate" in name) and "Version" not in name:
            old = Label.of(self.label)
            self.label = str(old._replace(updates=str(int(old.updates) + 1)))
            self.cache_is_stale = True
            if api.mm_schedule.embedding_cache is not None:  # what the old weights made of images
                api.mm_schedule.embedding_cache.clear()

    def before_match(self, req: Req) -> None:
        """Give a request that scores a part of the cache in which only these weights have run."""
        if req.kv.holds_kv:
            return
        req.ext_state.logprobs.weights = {self.label}
        own, _, _ = (req.extra_key or "").partition(_SALT)
        salt = _SALT + Label.of(self.label).updates if self.cache_is_stale else ""
        req.extra_key = own + salt or None


def _checksum(config: Any) -> str:
    """Return a checksum of samples from all over the checkpoint, which any training changes."""
    from sglang_ext import heads

    with suppress(OSError, ValueError):  # weights may come in any form, or from nowhere
        find = heads.finder(config.model_path, config.revision, local_files_only=True)
        names, found = sorted({*heads.files_of(find, config.model_path).values()}), 0
        for path in (Path(find(name) or name) for name in names):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for start in range(0, size, size * len(names) // _SAMPLES + 1):
                    file.seek(start)
                    found = zlib.crc32(file.read(_SAMPLE_BYTES), found)
        return f"{found:08x}"
    return ""
