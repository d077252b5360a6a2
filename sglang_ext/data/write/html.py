"""A page with each token coloured by its logprob, and its alternatives on hover."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

import jinja2
import numpy as np

from sglang_ext.api.scoring import is_messages, parse_part
from sglang_ext.client.client import Client
from sglang_ext.client.windows import turns
from sglang_ext.data.read.messages import text_of
from sglang_ext.data.rows import Fields, Row
from sglang_ext.data.write import Output
from sglang_ext.data.write.staging import Staged
from sglang_ext.data.write.token_text import TokenTexts
from sglang_ext.data.write.writer import Record, Writer

Span = tuple[str, int, str]  # a token's text, shade and note

# The page's template has a colour for each nat up to this one.
DARKEST, _MOST_ALTERNATIVES = 12, 10
# A browser would turn a carriage return into a line feed, and drop a NUL.
_CONTROLS = str.maketrans({"\r": "&#13;", "\0": "\u2400"})


class Page(Writer):
    """Written as the results arrive, so that it needs no memory and a part of it can be read."""

    subject, measure = "Logprobs of", "Logprob"
    most_tokens = most_characters = sys.maxsize  # that are shown of an item, and of its context
    legend: Sequence[tuple[int, str]] = [
        (shade, "≤ " * (shade == DARKEST) + str(-shade)) for shade in range(0, DARKEST + 1, 2)
    ]

    def __init__(self, name: str, output: Output, client: Client, stack: ExitStack) -> None:
        self.staged, self.source, self.totals = Staged(name), output.source, output.totals
        self.client, self.stack, self.count = client, stack, 0
        files = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        self.macros = vars(files.get_template("page.html").module)

    def begin(self, record: Record) -> None:
        [anchor] = self.client.tokenize([{"continuation": "a"}])
        if "error" in anchor:
            raise ValueError(f"--html needs the model's tokenizer: {anchor['error']['message']}")
        self.texts = TokenTexts(
            self.client.decode, anchor["input_ids"][anchor["positions"]].tolist()
        )
        self.file: IO[bytes] = self.stack.enter_context(self.staged.working.open("wb"))
        names = (record[key]["name"] for key in ("model", "reference") if record.get(key))
        self._put("head", self, self.source.title, ", against ".join(names), DARKEST)

    def write(self, rows: Sequence[Row]) -> None:
        results = [result for row in rows for result in row.results.values()]
        tops = (top[: self.most_tokens] for x in results for top in self.alternatives(x))
        self.texts.learn(
            [result.token_ids[: self.most_tokens].tolist() for result in results],
            {token for top in tops for token in top.ravel().tolist()},
        )
        sequences = self._sequences(rows)
        for row in rows:
            self.count += 1
            if row.error:
                self._put("skipped", self.labels(row, self.count), row.error)
            for name, result in row.results.items():
                found = self._turns(row.items[name], result, sequences.get((row, name), {}))
                shown = ((self._end_of(context), spans) for context, spans in found)
                labels = self.labels(row, self.count, name)
                self._put("item", labels, result, self.figure(result), shown, self.most_tokens)
        self.file.flush()

    def labels(self, row: Row, number: int, name: str | None = None) -> list[str]:
        labels = [f"Item {number}"]
        labels += [] if row.fields.get("id") is None else [f"id {str(row.fields['id'])[:200]}"]
        return labels + ([name] if name and len(row.results) > 1 else [])

    def _end_of(self, context: str) -> str:
        return "…" * (len(context) > self.most_characters) + context[-self.most_characters :]

    def finish(self) -> None:
        self._put("foot", " · ".join(map(str.strip, str(self.totals).splitlines())))
        self.file.close()
        self.staged.finish()

    def _put(self, macro: str, *arguments: Any) -> None:
        self.file.write(self.rendered(macro, *arguments))

    def rendered(self, macro: str, *arguments: Any) -> bytes:
        return str(self.macros[macro](*arguments)).translate(_CONTROLS).encode(errors="replace")

    def _sequences(self, rows: Sequence[Row]) -> dict[tuple[Row, str], Fields]:
        """Return the tokens of each conversation, in which a word stands for each image."""

        def shown(messages: list[Fields] | None) -> list[Fields] | None:
            return messages and [
                m | {"content": text_of(m)} if isinstance(m.get("content"), list) else m
                for m in messages
            ]

        chats = {
            (row, name): item | {key: shown(item.get(key)) for key in ("context", "continuation")}
            for row in rows
            for name, item in row.items.items()
            if row.results and is_messages(item["continuation"])
        }
        which = self.source.layout.scored_turns or "all"
        found = self.client.tokenize(list(chats.values()), scored_turns=which)
        return dict(zip(chats, found, strict=True))

    def _turns(self, item: Fields, result: Any, sequence: Fields) -> Iterator[tuple[str, Any]]:
        """Yield each stretch of context, with the spans of the scored tokens that follow it."""
        if len(sequence.get("positions", ())) != (count := len(result.token_ids)):
            yield self._context(item), self._spans(result, range(count))
            return
        ids, scored, done = sequence["input_ids"].tolist(), turns(sequence["positions"]), 0
        scored.append(range(len(ids), len(ids)))
        starts = [0, *(turn.stop for turn in scored)]
        between = [ids[start : turn.start] for start, turn in zip(starts, scored, strict=False)]
        for context, turn in zip(self.texts.of_rows(between), scored, strict=True):
            yield context, self._spans(result, range(done, done := done + len(turn)))

    def _context(self, item: Fields) -> str:
        context = parse_part(item.get("context", ""), "context")
        if isinstance(context, list):
            return "".join(f"{turn['role']}: {text_of(turn)}\n" for turn in context)
        if not isinstance(context, str):
            return self.texts.of_rows([context.tolist()])[0]
        return context.rstrip() if isinstance(item["continuation"], str) else context

    def _spans(self, result: Any, turn: range) -> Iterator[Span]:
        """Yield a span for each token, or for the tokens that make one character."""
        turn = range(turn.start, min(turn.stop, self.most_tokens))
        for places, text in self.texts.split(result.token_ids[turn.start : turn.stop].tolist()):
            positions = turn[places.start : places.stop]
            note = "\n\n".join(self.note(result, position) for position in positions)
            yield text, self.shade(result, positions), note

    def alternatives(self, result: Any) -> list[np.ndarray]:
        return [] if result.top_ids is None else [result.top_ids[:, :_MOST_ALTERNATIVES]]

    def figure(self, result: Any) -> str:
        return f"logprob {result.sum_logprob:.2f}"

    def shade(self, result: Any, positions: range) -> int:
        return round(min(-sum(float(result.logprobs[position]) for position in positions), DARKEST))

    def note(self, result: Any, position: int) -> str:
        lines = [self.line(result.token_ids[position], result.logprobs[position])]
        if result.ranks is not None:
            lines.append(f"rank {result.ranks[position]}")
        if result.entropy is not None:
            lines.append(f"entropy {result.entropy[position]:.2f}")
        return "\n".join(lines + self.likeliest(result, position, _MOST_ALTERNATIVES))

    def likeliest(self, score: Any, position: int, most: int) -> list[str]:
        if score is None or score.top_ids is None:
            return []
        top = score.top_ids[position, :most], score.top_logprobs[position]
        return ["likeliest:", *map(self.line, *top)]

    def line(self, token: Any, logprob: Any) -> str:
        text = json.dumps(self.texts.of(int(token)), ensure_ascii=False)
        return f"{logprob:6.2f} {math.exp(logprob):6.1%}  {text}"
