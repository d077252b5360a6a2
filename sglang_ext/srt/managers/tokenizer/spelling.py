"""What each token spells in the middle of a text, and where in a text it lies."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sglang_ext.srt.compat.api import token_id_to_bytes
from sglang_ext.tokenization.joins import TextEncoder

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BROKEN = "\ufffd"  # what a tokenizer decodes part of a character to


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._texts = tokenizer, TextEncoder(tokenizer)
        self.text, self.raw = cache(self.decode), cache(self._raw)
        self.alone = cache(lambda token: tokenizer.decode([token]))  # as `/generate` shows it
        self.is_byte, self.is_special = cache(self._is_byte), cache(self._is_special)

    def decode(self, *tokens: int) -> str:
        return self._texts.spelled(tokens)

    def reversible(self, token: int) -> str:
        """Return a token's text, or for a part of a character, one character for each byte."""
        return self.raw(token).decode("latin-1") if self.is_part(token) else self.text(token)

    def is_part(self, token: int) -> bool:
        return _BROKEN in (text := self.text(token)) and self.raw(token) != text.encode()

    def _piece(self, token: int) -> re.Match[str] | None:
        convert = getattr(self.tokenizer, "convert_ids_to_tokens", None)
        return _BYTE_PIECE.fullmatch(str(convert(token))) if convert else None

    def _raw(self, token: int) -> bytes:
        if _BROKEN not in (text := self.text(token)):
            return text.encode()
        if piece := self._piece(token):
            return bytes.fromhex(piece[1])
        return bytes(token_id_to_bytes(self.tokenizer, token) or text.encode())

    def _is_byte(self, token: int) -> bool:
        """Whether it is decoded together with its neighbours."""
        return self.is_part(token) or self._piece(token) is not None

    def _is_special(self, token: int) -> bool:
        return not self._texts.spelled([token], skip_special_tokens=True)


spelling_of = lru_cache(maxsize=1)(Spelling)


class Offsets:
    """The character at which each token of a generated text begins."""

    def __init__(self, spelling: Spelling, skips_special: bool) -> None:
        self.spelling, self.skips_special, self.characters = spelling, skips_special, 0
        self._run: list[int] = []  # the latest bytes, which `characters` does not count yet
        self._bytes = bytearray()

    def next(self, token: int) -> int:
        spelling = self.spelling
        if self.skips_special and spelling.is_special(token):
            return self.characters + len(self._bytes.decode(errors="replace"))
        if spelling.is_byte(token):
            begun = (self._bytes + spelling.raw(token)[:1]).decode(errors="replace")
            self._run.append(token)
            self._bytes += spelling.raw(token)
            return self.characters + len(begun) - 1
        offset = self.characters + (len(spelling.decode(*self._run)) if self._run else 0)
        self.characters = offset + len(spelling.text(token))
        self._run, self._bytes = [], bytearray()
        return offset


def prompt_offsets(spelling: Spelling, text: str, tokens: Sequence[int]) -> list[int]:
    """Return where each token begins in `text`. An added token, such as BOS, has no width."""
    data, at, starts = text.encode(errors="replace"), 0, []
    words = b"".join(spelling.raw(token) for token in tokens if not spelling.is_special(token))
    adds_space, lost = _spaces(words) > _spaces(data), 0
    for token in tokens:
        raw = spelling.raw(token)
        if not spelling.is_special(token):
            if adds_space or not data.startswith(raw, at):
                raw, adds_space = raw.removeprefix(b" "), False
            # A tokenizer may normalise, so that some tokens are not in the text.
            found = data.find(raw, at, at + 4 * lost + len(raw))
        else:
            found = at if data.startswith(raw, at) else -1
        starts.append(max(at, found))
        at, lost = (at, lost + len(raw)) if found < 0 else (found + len(raw), 0)
    begins = np.frombuffer(data + b" ", np.uint8) & 0xC0 != 0x80
    return (begins.cumsum() - 1)[starts].tolist()


def _spaces(data: bytes) -> int:
    return len(data) - len(data.lstrip(b" "))
