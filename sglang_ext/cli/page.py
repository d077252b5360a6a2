"""`--html`: a page with each token coloured by its logprob, and its alternatives on hover."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import jinja2

from sglang_ext.cli.lines import Line
from sglang_ext.cli.pieces import Pieces
from sglang_ext.client import Score
from sglang_ext.evaluation.served import Served
from sglang_ext.protocol import Item

# The page's template has a colour for each nat up to this one.
_DARKEST, _MOST_ALTERNATIVES = 12, 10
# A browser would turn a carriage return into a line feed, and drop a NUL.
_CONTROLS = str.maketrans({"\r": "&#13;", "\0": "\u2400"})


class Page:
    """Written as the results arrive, so that it needs no memory and a part of it can be read."""

    def __init__(self, file: IO[str], served: Served, title: str) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("sglang_ext.cli", "."), autoescape=True
        )
        self.file, self.count = file, 0
        self.macros = vars(environment.get_template("page.html").module)
        self.pieces = Pieces(served.decode, served.encode(["a"], False)[0])
        self._put(self.macros["head"](title, _DARKEST))

    def write(self, lines: Sequence[Line], results: Sequence[Score]) -> None:
        tops = (r.top_ids[:, :_MOST_ALTERNATIVES] for r in results if r.top_ids is not None)
        self.pieces.learn(
            [result.token_ids.tolist() for result in results],
            {token for top in tops for token in top.ravel().tolist()},
        )
        for line, result in zip(lines, results, strict=True):
            self.count += 1
            context, spans = self._context(line), self._spans(result)
            self._put(self.macros["item"](self.count, result, context, spans))
        self.file.flush()

    def finish(self, summary: str) -> None:
        self._put(self.macros["foot"](summary))

    def _put(self, markup: str) -> None:
        self.file.write(str(markup).translate(_CONTROLS))

    def _context(self, line: Line) -> str:
        item = Item.model_validate(line.item)
        if isinstance(item.context, list):
            return "".join(f"{turn.get('role')}: {turn.get('content')}\n" for turn in item.context)
        if not isinstance(item.context, str):
            return self.pieces.text(*item.context.tolist())
        return item.context.rstrip() if isinstance(item.continuation, str) else item.context

    def _spans(self, result: Score) -> Iterator[tuple[str, int, str]]:
        """The text, the shade and the note of each token, or of the tokens of one character."""
        for positions, text in self.pieces.split(result.token_ids.tolist()):
            surprise = -sum(float(result.logprobs[position]) for position in positions)
            note = "\n\n".join(self._note(result, position) for position in positions)
            yield text, round(min(surprise, _DARKEST)), note

    def _note(self, result: Score, position: int) -> str:
        rows = [self._row(result.token_ids[position], result.logprobs[position])]
        if result.ranks is not None:
            rows.append(f"rank {result.ranks[position]}")
        if result.entropy is not None:
            rows.append(f"entropy {result.entropy[position]:.2f}")
        if result.top_ids is not None and result.top_logprobs is not None:
            top = result.top_ids[position, :_MOST_ALTERNATIVES], result.top_logprobs[position]
            rows += ["likeliest:", *map(self._row, *top)]
        return "\n".join(rows)

    def _row(self, token: Any, logprob: Any) -> str:
        text = json.dumps(self.pieces.text(int(token)), ensure_ascii=False)
        return f"{logprob:6.2f} {math.exp(logprob):6.1%}  {text}"
