"""The key of an image in SGLang's caches. Any of its processes may compute it."""

import hashlib
from typing import Any

from sglang_ext.srt.hooks import Original


def identify(original: Original, item: Any) -> None:
    """SGLang 0.5.23 hashes only the pixels, which a plain image shares with itself turned."""
    is_new = item.hash is None and item.pad_value is None
    original(item)
    if is_new:
        small = {k: x.tolist() for k, x in item.model_specific_data.items() if _is_small(x)}
        form = item.hash, tuple(getattr(item.feature, "shape", ())), sorted(small.items())
        item.set_hash(int.from_bytes(hashlib.blake2b(repr(form).encode(), digest_size=8).digest()))


def _is_small(value: Any) -> bool:
    """Return whether the value is an array such as an image's grid of patches, or its size."""
    return hasattr(value, "tolist") and sum(value.shape) <= 64
