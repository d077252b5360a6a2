"""Where a chat template writes each assistant turn, in its text of a whole conversation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix
from typing import Any

Message = dict[str, Any]
# Takes the messages, and whether to add the generation prompt. Keywords go to the template.
Render = Callable[..., str]

_LOOP = re.compile(r"(\{%[-+]?\s*for\s+(\w+)\s+in\b.*?)([-+]?%\})", re.DOTALL)
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]]*$")


class TurnFinder:
    """Finds turns by rendering the messages before them, and by watching the template's loop.

    Either alone falls short: a template may rewrite a turn once others follow it, or write a
    header with the message before. The users' text is never searched, so it cannot mislead.
    """

    def __init__(self, messages: list[Message], render: Render, template: str) -> None:
        self.messages, self.render, self.template = messages, render, template
        self.text = render(messages, False)

    def span(self, index: int) -> tuple[int, int] | None:
        """Return the characters from the end of a turn's header to the end of the turn."""
        start, stop = self._start(index), self._stop(index)
        return None if start is None or stop is None or start >= stop else (start, stop)

    def _start(self, index: int) -> int | None:
        before = index or 1  # no template renders an empty conversation
        if (prompt := self._first(before, True)) is None:
            return None
        if index and self.text.startswith(prompt):
            return len(prompt)
        history = commonprefix([prompt, self._first(before, False) or ""])
        unchanged = index > 0 and self.text.startswith(history)
        begin = len(history) if unchanged else self._begins.get(index)
        if begin is None or not history:
            return None
        # A generation prompt may go on after the header, as with `<think>`.
        header = prompt[len(history) :]
        written = commonprefix([header, self.text[begin : begin + len(header)]])
        if written != header:
            written = _OPEN_TAG.sub("", written)
        return begin + len(written) if written or unchanged or not header else None

    def _stop(self, index: int) -> int | None:
        if index + 1 == len(self.messages):
            return len(self.text)
        stop = self._begins.get(index + 1)
        # If the loop writes nothing for the next message, this turn may hold that message's text.
        if stop is not None and stop < self._begins.get(index + 2, len(self.text)):
            return stop
        through = self._first(index + 1, False)
        return len(through) if through and self.text.startswith(through) else None

    def _first(self, count: int, prompted: bool) -> str | None:
        try:
            return self.render(self.messages[:count], prompted)
        except ValueError:
            return None

    @cached_property
    def _begins(self) -> dict[int, int]:
        """Where the loop that writes the most text comes to each message."""
        mark = next(c for c in map(chr, itertools.count(0xF0000)) if c not in self.text)
        indices, numbers = {id(m): i for i, m in enumerate(self.messages)}, itertools.count()

        def note(loop: int, value: object) -> str:
            return f"{mark}{loop} {indices[id(value)]}{mark}" if id(value) in indices else ""

        def watched(loop: re.Match[str]) -> str:
            # The empty `if` ends as the loop's tag did, so white space is trimmed as before.
            call = f"{{{{ _ext_note({next(numbers)}, {loop[2]}) }}}}"
            return f"{loop[1]}%}}{call}{{% if false %}}{{% endif {loop[3]}"

        try:
            template = _LOOP.sub(watched, self.template)
            parts = self.render(self.messages, False, chat_template=template, _ext_note=note)
        except ValueError:
            return {}
        texts, notes = parts.split(mark)[::2], parts.split(mark)[1::2]
        if "".join(texts) != self.text:
            return {}
        loops = defaultdict(list)
        for found, offset in zip(notes, itertools.accumulate(map(len, texts)), strict=False):
            loop, index = map(int, found.split())
            loops[loop].append((index, offset))
        in_order = [
            stops
            for stops in loops.values()
            if all(a < b for (a, _), (b, _) in itertools.pairwise(stops))
        ]
        return dict(max(in_order, key=lambda stops: stops[-1][1] - stops[0][1], default=[]))
