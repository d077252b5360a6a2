"""`--html`: a page with each token coloured by its logprob, and its alternatives on hover."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import jinja2
import numpy as np

from sglang_ext.api.scoring import Item
from sglang_ext.cli.conversations import text_of
from sglang_ext.cli.lines import Line
from sglang_ext.cli.pieces import Pieces
from sglang_ext.cli.staging import Staged
from sglang_ext.cli.stride import runs
from sglang_ext.client import Score
from sglang_ext.evaluation.served import Served

Span = tuple[str, int, str]

# The page's template has a colour for each nat up to this one.
DARKEST, _MOST_ALTERNATIVES = 12, 10
# A browser would turn a carriage return into a line feed, and drop a NUL.
_CONTROLS = str.maketrans({"\r": "&#13;", "\0": "\u2400"})


class Page:
    """Written as the results arrive, so that it needs no memory and a part of it can be read."""

    subject, measure = "Logprobs of", "Logprob"
    legend: Sequence[tuple[int, str]] = [
        (shade, "≤ " * (shade == DARKEST) + str(-shade)) for shade in range(0, DARKEST + 1, 2)
    ]

    def __init__(self, name: str, served: Served, title: str, model: str, stack: ExitStack) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("sglang_ext.cli", "."), autoescape=True
        )
        self.macros = vars(environment.get_template("page.html").module)
        self.staged, self.count = Staged(name), 0
        self.pieces = Pieces(served.decode, served.encode(["a"], False)[0])
        self.file = stack.enter_context(
            self.staged.working.open("w", encoding="utf-8", errors="replace")
        )
        self._put(self.macros["head"](self, title, model, DARKEST))

    def write(self, lines: Sequence[Line]) -> None:
        results = [result for line in lines for result in line.results.values()]
        tops = (top for result in results for top in self.alternatives(result))
        self.pieces.learn(
            [result.token_ids.tolist() for result in results],
            {token for top in tops for token in top.ravel().tolist()},
        )
        for line in lines:
            self.count += 1
            labels = [f"Item {self.count}"]
            labels += [] if line.fields.get("id") is None else [f"id {line.fields['id']}"]
            if line.error:
                self._put(self.macros["skipped"](labels, line.error))
            for name, result in line.results.items():
                own = labels + [name] * (len(line.results) > 1)
                turns = self._turns(line, name)
                self._put(self.macros["item"](own, result, self.figure(result), turns))
        self.file.flush()

    def finish(self, summary: str) -> None:
        self._put(self.macros["foot"](summary))
        self.file.close()
        self.staged.finish()

    def _put(self, markup: str) -> None:
        self.file.write(str(markup).translate(_CONTROLS))

    def _turns(self, line: Line, name: str) -> list[tuple[str, Iterator[Span]]]:
        """Each stretch of context, with the scored tokens that follow it."""
        result, sequence = line.results[name], line.sequences.get(name)
        count = len(result.token_ids)
        if sequence is None or len(sequence["positions"]) != count:
            return [(self._context(line.items[name]), self._spans(result, range(count)))]
        ids, turns = sequence["input_ids"].tolist(), runs(sequence["positions"])
        turns.append(range(len(ids), len(ids)))
        starts = [0, *(turn.stop for turn in turns)]
        between = [ids[start : turn.start] for start, turn in zip(starts, turns, strict=False)]
        found, done = [], 0
        for context, turn in zip(self.pieces.texts(between), turns, strict=True):
            found.append((context, self._spans(result, range(done, done := done + len(turn)))))
        return found

    def _context(self, fields: dict[str, Any]) -> str:
        item = Item.model_validate(fields | {"image_data": None})
        if isinstance(item.context, list):
            return "".join(f"{turn['role']}: {text_of(turn)}\n" for turn in item.context)
        if not isinstance(item.context, str):
            return self.pieces.texts([item.context.tolist()])[0]
        return item.context.rstrip() if isinstance(item.continuation, str) else item.context

    def _spans(self, result: Score, turn: range) -> Iterator[Span]:
        """The text, the shade and the note of each token, or of the tokens of one character."""
        for places, text in self.pieces.split(result.token_ids[turn.start : turn.stop].tolist()):
            positions = turn[places.start : places.stop]
            note = "\n\n".join(self.note(result, position) for position in positions)
            yield text, self.shade(result, positions), note

    def alternatives(self, result: Score) -> list[np.ndarray]:
        return [] if result.top_ids is None else [result.top_ids[:, :_MOST_ALTERNATIVES]]

    def figure(self, result: Score) -> str:
        return f"logprob {result.sum_logprob:.2f}"

    def shade(self, result: Score, positions: range) -> int:
        return round(min(-sum(float(result.logprobs[position]) for position in positions), DARKEST))

    def note(self, result: Score, position: int) -> str:
        rows = [self.row(result.token_ids[position], result.logprobs[position])]
        if result.ranks is not None:
            rows.append(f"rank {result.ranks[position]}")
        if result.entropy is not None:
            rows.append(f"entropy {result.entropy[position]:.2f}")
        if result.top_ids is not None and result.top_logprobs is not None:
            top = result.top_ids[position, :_MOST_ALTERNATIVES], result.top_logprobs[position]
            rows += ["likeliest:", *map(self.row, *top)]
        return "\n".join(rows)

    def row(self, token: Any, logprob: Any) -> str:
        text = json.dumps(self.pieces.text(int(token)), ensure_ascii=False)
        return f"{logprob:6.2f} {math.exp(logprob):6.1%}  {text}"
