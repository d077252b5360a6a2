"""Where a chat template writes each assistant turn, in its text of a whole conversation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

Message = dict[str, Any]
# Takes the messages, and whether to add the generation prompt. Keywords go to the template.
Render = Callable[..., str]
Span = tuple[int, int]

_TAG = re.compile(
    r"\{#.*?#\}|(\{%[-+]?\s*(for\s+(\w*)|endfor|generation|endgeneration).*?)([-+]?%\})", re.DOTALL
)
_OPEN_TAG, _FIRST_LINE = re.compile(r"[<\[][^<>\[\]]*$"), re.compile(r"\s*.*\n*")
_ROLE_MARK = re.compile(r"<[^<>\s]+>")
_BREAK_AFTER_EOS = re.compile(r"eos_token *\}\}\n\s*\{%(?!-)")
_QUESTION = {"role": "user", "content": "x"}


class Trace(NamedTuple):
    """What a template did as it wrote a text."""

    turns: dict[int, Span]  # by message: what its loop wrote for an assistant's
    hollow: set[int]  # those after which it wrote nothing for the next message
    marked: list[Span]  # its `{% generation %}` blocks


class TurnFinder:
    """Finds turns by rendering the messages before them, and by watching the template's loop.

    Either alone falls short: a template may rewrite a turn once others follow it, or write a
    header with the message before. The users' text is never searched, so it cannot mislead.
    """

    def __init__(self, messages: list[Message], render: Render, template: str) -> None:
        self.messages, self.render, self.template = messages, render, template
        self.text = render(messages, False)
        self.ending = self._role_mark(messages) if self._has_no_end_mark else ""  # follows `text`

    def spans(self, index: int) -> list[Span]:
        """Return the characters that a trainer scores for a turn, or none if they are not found."""
        turns, _, marked = self._trace
        if marked and len(marked) == len(answers := _answers(self.messages)):
            return [marked[answers.index(index)]]
        if marked and index in turns:
            later = min([start for n, (start, _) in turns.items() if n > index], default=None)
            return [x for x in marked if turns[index][0] <= x[0] < (later or len(self.text))]
        start, stop = self._start(index), self._stop(index)
        if start is None or stop is None or start > stop:
            return []
        if self._has_no_end_mark and (mark := _ROLE_MARK.match(self.text[stop:] + self.ending)):
            stop += mark.end()
        # In Zephyr's template, the line break after a turn is only the layout of its source.
        stop -= self.text.endswith("\n", 0, stop) and bool(_BREAK_AFTER_EOS.search(self.template))
        return [(start, stop)] if start < stop else []

    def _start(self, index: int) -> int | None:
        begin, _ = self._trace.turns.get(index, (None, 0))
        history, header = self._prompt(self.messages[: index or 1])
        unchanged = index > 0 and self.text.startswith(history)
        if (at := len(history) if unchanged else begin) is None or not history:
            return None
        if not header and self.text.startswith(usual := self._prompt([_QUESTION])[1], at):
            header = usual
        written = commonprefix([header, self.text[at : at + len(header)]])
        if written == header:
            return self._past_padding(index, at + len(header))
        # A generation prompt may go on after the role's line, as with `<think>`.
        written = _FIRST_LINE.findall(_OPEN_TAG.sub("", written))[0]
        return max(at + len(written), begin or 0) if written or unchanged else None

    def _prompt(self, messages: list[Message]) -> tuple[str, str]:
        """Return the text of the messages, and the generation prompt that follows it."""
        whole = self._rendered(messages, True) or ""
        history = commonprefix([whole, self._rendered(messages, False) or ""])
        return history, whole[len(history) :]

    def _past_padding(self, index: int, start: int) -> int:
        """The line breaks of an empty thought make one token with the header's, and so join it."""
        message = self.messages[index]
        is_padded = self.text.startswith("<think>\n\n</think>", start - len("<think>\n"))
        return start + (is_padded and "</think>" not in str(message.get("content")))

    def _stop(self, index: int) -> int | None:
        (turns, hollow, _), messages = self._trace, self.messages
        # What follows the loop ends the last turn, unless it is a prompt that is always written.
        is_last = index + 1 == len(messages)
        if is_last and (index not in turns or self._rendered(messages, True) != self.text):
            return len(self.text)
        if index in turns and not (index in hollow and self._shows(index + 1)):
            return turns[index][1]
        # The loop has written the next message's text within this turn, or cannot be followed.
        through = self._rendered(messages[: index + 1], False) or ""
        own = self._watched(messages[: index + 1], through).turns.get(index)
        start, written = 0, through
        if own and index in turns:
            start, written = turns[index][0], through[slice(*own)]
        return start + len(written) if written and self.text.startswith(written, start) else None

    def _shows(self, index: int) -> bool:
        """Return whether the template writes this message's content anywhere."""
        messages = list(self.messages)
        messages[index] = messages[index] | {"content": f"{messages[index].get('content')}."}
        return self._rendered(messages, False) != self.text

    @cached_property
    def _has_no_end_mark(self) -> bool:
        """Whether only the next role's mark ends an answer, as in GLM's templates."""
        chat = [_QUESTION, _QUESTION | {"role": "assistant"}, _QUESTION]
        text = self._rendered(chat, False) or ""
        _, stop = self._watched(chat, text).turns.get(1, (0, 0))
        return text[:stop].endswith("x") and bool(_ROLE_MARK.match(text, stop))

    def _role_mark(self, messages: list[Message]) -> str:
        """Return the mark with which a next message would end the last one."""
        role = "tool" if messages[-1].get("tool_calls") else "user"
        longer = [*messages, _QUESTION | {"role": role}]
        text = self._rendered(longer, False) or ""
        span = self._watched(longer, text).turns.get(len(messages) - 1)
        return mark[0] if span and (mark := _ROLE_MARK.match(text, span[1])) else ""

    def _rendered(self, messages: list[Message], prompted: bool, **own: Any) -> str | None:
        try:
            return self.render(messages, prompted, **own)
        except ValueError:
            return None

    @cached_property
    def _trace(self) -> Trace:
        return self._watched(self.messages, self.text)

    def _watched(self, messages: list[Message], text: str) -> Trace:
        notes, answers = self._notes(messages, text), _answers(messages)
        cuts = [offset for offset, _ in notes.pop("block", ())]
        # Of the loops that meet each answer once, the one that writes the most text.
        loops = (x for x in notes.values() if sum(is_answer for _, is_answer in x) == len(answers))
        steps = max(loops, key=lambda steps: steps[-1][0] - steps[0][0], default=[])
        spans = [*itertools.pairwise(offset for offset, _ in steps), (0, 1)]
        places = (place for place, (_, is_answer) in enumerate(steps[:-1]) if is_answer)
        pairs = [(index, spans[n], spans[n + 1]) for index, n in zip(answers, places, strict=False)]
        return Trace(
            turns={index: own for index, own, _ in pairs if range(*own)},
            hollow={index for index, _, following in pairs if not range(*following)},
            marked=[span for span in zip(cuts[::2], cuts[1::2], strict=False) if range(*span)],
        )

    def _notes(self, messages: list[Message], text: str) -> dict[str, list[tuple[int, bool]]]:
        """Render once more, and return where each loop over messages took a step or ended."""
        mark = next(c for c in map(chr, itertools.count(0xF0000)) if c not in text)
        running: list[str] = []  # the outermost loop over messages, while it runs
        notes = defaultdict(list)

        def note(tag: str, *step: object) -> str:
            role = step[0].get("role") if step and isinstance(step[0], Mapping) else None
            running.extend([tag] if role and not running else ())
            is_noted = tag == "block" or (tag in running and bool(role or not step))
            if tag in running and not step:
                running.clear()
            return f"{mark}{tag} {role == 'assistant'}{mark}" if is_noted else ""

        template = _with_notes(self.template)
        noted = self._rendered(messages, False, chat_template=template, _ext_note=note) or ""
        texts, tags = noted.split(mark)[::2], noted.split(mark)[1::2]
        if "".join(texts) == text:
            for tag, offset in zip(tags, itertools.accumulate(map(len, texts)), strict=False):
                notes[tag.split()[0]].append((offset, tag.endswith("True")))
        return notes


def _answers(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


@lru_cache(maxsize=16)
def _with_notes(template: str) -> str:
    """Return the template with a call of `_ext_note` after each tag of a loop or a block."""
    loops: list[int] = []

    def noted(tag: re.Match[str]) -> str:
        if tag[1] is None:  # a comment
            return tag[0]
        if tag[2].startswith("for"):
            loops.append(tag.start())
            arguments = f"'{loops[-1]}', {tag[3] or 'none'}"
        else:
            arguments = f"'{loops.pop()}'" if tag[2] == "endfor" and loops else "'block'"
        # The empty `if` ends as the tag did, so white space is trimmed as before.
        return f"{tag[1]}%}}{{{{ _ext_note({arguments}) }}}}{{% if false %}}{{% endif {tag[4]}"

    return _TAG.sub(noted, template)
