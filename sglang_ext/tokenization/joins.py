"""Texts as token ids that spell them: nothing is added where two texts meet, or after them."""

import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

Ids = list[int]
# Tokenizing takes some 300 bytes of memory for each of a text's.
_BATCH_CHARACTERS, _OVERLAP = 1 << 17, 2048
_GAP = re.compile(r"(?<=\S)\s")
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
        self._interned: dict[int, int] = {}  # one object for each id, and not for each token
        self._spaces = lru_cache(maxsize=1 << 16)(self._leading_spaces)

    def plain(self, text: str) -> Ids:
        if (ids := self._known.get(text)) is not None:
            return ids
        if len(text) <= 2 * _BATCH_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens=False)
        # A slice follows some of the text before it, so that it gets the tokens of the whole.
        ids, start, skipped = [], 0, 0
        while start < len(text):
            stop, following = self._cut(text, start + _BATCH_CHARACTERS)
            part = self.plain(text[max(0, start - _OVERLAP) : stop])[skipped:]
            ids += map(self._interned.setdefault, part, part)
            start, skipped = stop, following
        return ids

    def _cut(self, text: str, near: int) -> tuple[int, int]:
        """Return a place between two tokens, and how many the `_OVERLAP` before it makes."""
        if near + _OVERLAP >= len(text):
            return len(text), 0
        gaps = (gap.start() for gap in _GAP.finditer(text, near, near + _BATCH_CHARACTERS // 2))
        for place in itertools.chain(itertools.islice(gaps, 8), range(near, near + 256)):
            before = self.plain(text[place - _OVERLAP : place])
            if self.plain(text[place - _OVERLAP : place + _OVERLAP])[: len(before)] == before:
                return place, len(before)
        raise ValueError(f"the text cannot be cut near character {near}, and is too long whole")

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
