"""The text of each token, where a character may take several tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence

# What a tokenizer decodes part of a character to.
_BROKEN = "\ufffd"
_USUAL_GROUP, _LONGEST_GROUP, _KEPT = 4, 32, 1 << 18

Group = tuple[int, ...]


class TokenTexts:
    """Decodes in batches, since the tokenizer may be a server's."""

    def __init__(self, decode: Callable[[list[list[int]]], list[str]], anchor: list[int]) -> None:
        # Some tokenizers drop the space before a first word, so everything follows `anchor`.
        self.decode, self.anchor, self.skip = decode, anchor, len(decode([anchor])[0])
        self.known: dict[Group, str] = {}

    def learn(self, rows: Sequence[Sequence[int]], others: Iterable[int]) -> None:
        """Fetch at once what `split` of each row, and `of` each other token, will need."""
        if len(self.known) > _KEPT:
            self.known.clear()
        self._fetch((token,) for row in (*rows, others) for token in row)
        self._fetch(
            tuple(row[start : start + length])
            for row in rows
            for start, token in enumerate(row)
            if self.of(token).endswith(_BROKEN)
            for length in range(2, _USUAL_GROUP + 1)
        )

    def of(self, *tokens: int) -> str:
        self._fetch([tokens])
        return self.known[tokens]

    def of_rows(self, rows: Iterable[Sequence[int]]) -> list[str]:
        return [text[self.skip :] for text in self.decode([[*self.anchor, *row] for row in rows])]

    def split(self, row: Sequence[int]) -> Iterator[tuple[range, str]]:
        """Yield the shortest runs of positions that make whole characters, each with its text."""
        start = 0
        while start < len(row):
            stops = range(start + 1, min(start + _LONGEST_GROUP, len(row)) + 1)
            whole = (stop for stop in stops if not self.of(*row[start:stop]).endswith(_BROKEN))
            stop = next(whole, stops[-1])
            yield range(start, stop), self.of(*row[start:stop])
            start = stop

    def _fetch(self, groups: Iterable[Group]) -> None:
        if new := list({group for group in groups if group not in self.known}):
            self.known.update(zip(new, self.of_rows(new), strict=True))
