"""`sglang-ext score`: a file of items in, a result per item out."""

import argparse
import gc
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import orjson
from tqdm import tqdm

from sglang_ext.cli import flags, jsonl, lines, resume, stride, table
from sglang_ext.cli.engine import started
from sglang_ext.cli.lines import Line
from sglang_ext.cli.page import Page
from sglang_ext.client import Score
from sglang_ext.evaluation import calls
from sglang_ext.evaluation.served import Local, Remote, Served


def add_command(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a file of items", description=__doc__)
    flags.add(parser)
    parser.set_defaults(run=run)


@dataclass
class Totals:
    items: int = 0
    tokens: int = 0
    greedy: int = 0
    logprob: float = 0.0

    def add(self, results: Iterable[Score]) -> None:
        for result in results:
            self.items += 1
            self.tokens += len(result.token_ids)
            self.greedy += result.is_greedy
            self.logprob += result.sum_logprob

    def __str__(self) -> str:
        perplexity = table.perplexity(self.logprob, self.tokens)
        return (
            f"{self.items} items, {self.tokens} tokens, perplexity {perplexity:.3f} per token, "
            f"greedy accuracy {self.greedy / self.items:.4f} ({self.greedy} of {self.items})"
        )


def run(args: argparse.Namespace) -> None:
    flags.check(args)
    options, totals = flags.options(args), Totals()
    with ExitStack() as stack:
        source = stack.enter_context(lines.open_source(args.file))
        writer = _writer(args, source)
        count = _count(args, source)
        todo = lines.read(source, args.file, args.field, args.encoding)
        if args.resume:
            totals.add(resume.matched(writer.earlier(), todo, args.field, options))
        first = list(itertools.islice(todo, 1))
        if not first and not totals.items:
            raise ValueError("the input has no items")
        writer.open(stack)
        if first or args.html:
            html = args.html and stack.enter_context(open(args.html, "w", encoding="utf-8"))
            served = stack.enter_context(_served(args))
            page = _page(args, html, served, writer, totals.items) if html else None
            with tqdm(total=count, initial=totals.items, unit=" items", leave=False) as progress:
                for call in _calls(itertools.chain(first, todo), options):
                    results = _score(served, call, args, options)
                    writer.write(call, results)
                    if page:
                        page.write(call, results)
                    totals.add(results)
                    progress.update(len(call))
            if page:
                page.finish(str(totals))
        writer.finish()
    print(totals, file=sys.stderr)


def _count(args: argparse.Namespace, source: IO[bytes]) -> int | None:
    """Read the input through if it can be read twice: a bad line shows before the model loads."""
    if not source.seekable():
        return None
    start = source.tell()
    count = sum(1 for _ in lines.read(source, args.file, args.field, args.encoding))
    source.seek(start)
    return count


def _writer(args: argparse.Namespace, source: IO[bytes]) -> Any:
    if args.table:
        return table.Writer()
    if not lines.is_parquet(args.output or ""):
        return jsonl.Writer(args.output)
    if not args.output.lower().endswith(lines.suffix(args.output)):
        raise ValueError("--output: Parquet is compressed already, and takes no further suffix")
    from sglang_ext.cli import parquet

    types = parquet.column_types(source) if lines.is_parquet(args.file) else {}
    return parquet.Writer(args.output, types)


def _page(args: argparse.Namespace, file: IO[str], served: Served, writer: Any, kept: int) -> Page:
    """A page that begins with the results kept from an earlier run."""
    title = "standard input" if args.file == "-" else os.path.basename(args.file)
    page = Page(file, served, title)
    for row in writer.earlier() if kept else ():
        line, result = resume.restore("the output", row, args.field)
        page.write([line], [result])
    return page


def _calls(todo: Iterable[Line], options: dict[str, Any]) -> Iterator[list[Line]]:
    def size(line: Line) -> int:
        """A text has no more tokens than bytes."""
        values = line.item.values()
        return sum(v.size if isinstance(v, np.ndarray) else len(orjson.dumps(v)) for v in values)

    return calls.split(todo, size, 1 + options["top_k"] + len(options["candidate_ids"] or ()))


def _score(
    served: Served, call: list[Line], args: argparse.Namespace, options: dict[str, Any]
) -> list[Score]:
    def send(part: list[Line]) -> list[Score]:
        if args.url:  # httpx leaves each reply in a reference cycle, and replies are large
            gc.collect()
        return served.score([line.item for line in part], [line.name for line in part], **options)

    if args.stride is None:
        try:
            return send(call)
        except ValueError as error:
            hint = "; --stride scores long items" if "context window" in str(error) else ""
            raise ValueError(f"{error}{hint}") from None
    if args.stride > (window := served.window(args.window, "--window")):
        raise ValueError(f"--stride must not exceed the window, {window}")
    groups = stride.cut(served, call, window, args.stride)
    parts = _calls(itertools.chain.from_iterable(groups), options)
    results = itertools.chain.from_iterable(map(send, parts))
    return [stride.join(list(itertools.islice(results, len(group)))) for group in groups]


@contextmanager
def _served(args: argparse.Namespace) -> Iterator[Served]:
    if args.url:
        yield Remote(args.url, args.api_key)
    else:
        with started(args.model, args.verbose) as engine:
            yield Local(engine)
