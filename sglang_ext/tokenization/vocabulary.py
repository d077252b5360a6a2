"""A checksum that tells whether two tokenizers give their ids the same meaning."""

import functools
import zlib
from typing import Any


@functools.lru_cache(maxsize=1)
def checksum(tokenizer: Any) -> str | None:
    """Added tokens are left out, since a fine-tune may name those that its base keeps spare."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    size = tokenizer.vocab_size
    tokens = sorted((token, str(name)) for name, token in tokenizer.get_vocab().items())
    return f"{zlib.crc32(ascii([pair for pair in tokens if pair[0] < size]).encode()):08x}"
