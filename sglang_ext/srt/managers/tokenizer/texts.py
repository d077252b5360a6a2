"""Texts as token ids that spell them: nothing is added where two texts meet, or after them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

Ids = list[int]
# A text is put after one of these, to encode it as a part of a longer one. They rarely merge.
_ANCHORS = "\n", "\ue000", "0"


class Texts:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def plain(self, text: str) -> Ids:
        return self.tokenizer.encode(text, add_special_tokens=False)

    @cached_property
    def lead(self) -> Ids:
        """What the tokenizer puts before a text, such as BOS."""
        bare, full = self.plain("a"), self.tokenizer.encode("a", add_special_tokens=True)
        return full[: full.index(bare[0])] if bare and bare[0] in full else []

    def led(self, ids: Ids) -> Ids:
        return ids if ids[: len(self.lead)] == self.lead else self.lead + ids

    def split(self, context: str, continuation: str) -> tuple[Ids, Ids]:
        """The ids of each. They are the two's own encoding, unless a token spans the join."""
        own, whole = self.plain(context), self.plain(context + continuation)
        before, after = whole[: len(own)], whole[len(own) :]
        same = before == own or self._pieces(before) == self._pieces(own)
        if after and same and not (own and self._adds_space(after, continuation)):
            return before, after
        return own, self.following(continuation)

    def following(self, text: str) -> Ids:
        """Without the space that SentencePiece puts before a first word."""
        alone = self.plain(text)
        if self._adds_space(alone, text):
            for anchor in _ANCHORS:
                before, whole = self.plain(anchor), self.plain(anchor + text)
                after = whole[len(before) :]
                if after and whole[: len(before)] == before and not self._adds_space(after, text):
                    return after
        return alone

    def spelled(self, ids: Sequence[int], **options: bool) -> str:
        """What the ids decode to in the middle of a text."""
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
        start = self.spelled(ids[: written + 1])
        return len(start) - len(start.lstrip(" ")) > written
