"""Texts as token ids that spell them: nothing is added where two texts meet, or after them."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

Ids = list[int]
# Tokenizing takes some 300 bytes of memory for each of a text's.
_BATCH_CHARACTERS = 1 << 17
# A text is put after one of these, to encode it as a part of a longer one. They rarely merge.
_ANCHORS = "\n", "\ue000", "0"


def encode_all(tokenizer: Any, texts: list[str], special: bool) -> list[Ids]:
    if not getattr(tokenizer, "is_fast", False):
        return [tokenizer.encode(text, add_special_tokens=special) for text in texts]
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    batches: dict[int, list[str]] = {}
    for end, text in zip(itertools.accumulate(map(len, texts)), texts, strict=True):
        batches.setdefault(end // _BATCH_CHARACTERS, []).append(text)
    return [
        ids
        for batch in batches.values()
        for ids in tokenizer(batch, add_special_tokens=special, **options)["input_ids"]
    ]


class TextEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._known: dict[str, Ids] = {}
        self._spaces = lru_cache(maxsize=1 << 16)(self._leading_spaces)

    def plain(self, text: str) -> Ids:
        if (ids := self._known.get(text)) is not None:
            return ids
        return self.tokenizer.encode(text, add_special_tokens=False)

    def with_cache(self, texts: Iterable[str]) -> "TextEncoder":
        """Return a copy that has already encoded these texts, in bulk and on every core."""
        unique, other = list(dict.fromkeys(texts)), copy.copy(self)
        other._known = dict(zip(unique, encode_all(self.tokenizer, unique, False), strict=True))
        return other

    @cached_property
    def bos(self) -> Ids:
        """The tokens that the tokenizer puts before a text, if any."""
        bare, full = self.plain("a"), self.tokenizer.encode("a", add_special_tokens=True)
        return full[: full.index(bare[0])] if bare and bare[0] in full else []

    def with_bos(self, ids: Ids) -> Ids:
        return ids if ids[: len(self.bos)] == self.bos else self.bos + ids

    def split(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """Return the ids of each text, from their joint encoding unless a token spans the join."""
        own, whole = self.plain(context), self.plain(context + continuation)
        before, after = whole[: len(own)], whole[len(own) :]
        same = before == own or self._pieces(before) == self._pieces(own)
        if after and same and not (own and self._adds_space(after, continuation)):
            return before, after
        return own, self.following(continuation)

    def following(self, text: str) -> Ids:
        """Return the ids without the space that SentencePiece puts before a first word."""
        alone = self.plain(text)
        if self._adds_space(alone, text):
            for anchor in _ANCHORS:
                before, whole = self.plain(anchor), self.plain(anchor + text)
                after = whole[len(before) :]
                if after and whole[: len(before)] == before and not self._adds_space(after, text):
                    return after
        return alone

    def spelled(self, ids: Sequence[int], **options: bool) -> str:
        """Return the text that the ids decode to in the middle of a longer one."""
        word, skip = self._word
        return self.tokenizer.decode([*word, *ids], **options)[skip:]

    def _pieces(self, ids: Ids) -> str:
        return "".join(self.tokenizer.convert_ids_to_tokens(ids))

    @cached_property
    def _word(self) -> tuple[Ids, int]:
        """Decoding drops the space before a first word, so another word must come first."""
        ids = self.plain("a")
        return ids, len(self.tokenizer.decode(ids))

    def _adds_space(self, ids: Ids, text: str) -> bool:
        written = len(text) - len(text.lstrip())
        return self._spaces(tuple(ids[: written + 1])) > written

    def _leading_spaces(self, ids: tuple[int, ...]) -> int:
        start = self.spelled(ids)
        return len(start) - len(start.lstrip(" "))
