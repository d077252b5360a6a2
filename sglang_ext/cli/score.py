"""`sglang-ext score`: a data set in, and its rows out, each with its results."""

import argparse
import asyncio
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from sglang_ext.api import calls
from sglang_ext.cli import flags, jsonl, record, resume, runs, table
from sglang_ext.cli.engine import started
from sglang_ext.cli.lines import Input, Line, without_nulls
from sglang_ext.cli.page import Page
from sglang_ext.cli.readers import Row
from sglang_ext.cli.scorer import Scorer
from sglang_ext.evaluation.served import Local, Remote, Served


def add_command(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a data set", description=__doc__)
    flags.add(parser)
    parser.set_defaults(run=run, sglang_flags=[])


@dataclass
class Totals:
    rows: int = 0
    skipped: int = 0
    items: int = 0
    tokens: int = 0
    greedy: int = 0
    logprob: float = 0.0

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.rows += 1
            self.skipped += line.error is not None
            for result in line.results.values():
                self.items += 1
                self.tokens += len(result.token_ids)
                self.greedy += result.is_greedy
                self.logprob += result.sum_logprob

    def __str__(self) -> str:
        parts = [f"{self.items} items, {self.tokens} tokens"]
        if self.items:
            parts += [
                f"perplexity {table.perplexity(self.logprob, self.tokens):.3f} per token",
                f"greedy accuracy {self.greedy / self.items:.4f} ({self.greedy} of {self.items})",
            ]
        if self.skipped:
            parts.append(f"{self.skipped} of {self.rows} rows skipped for errors")
        return ", ".join(parts)


def run(args: argparse.Namespace) -> None:
    flags.complete(args)
    flags.options(args)
    with ExitStack() as stack:
        job = Run(args, flags.input_of(args), stack)
        try:
            job.run()
        except BaseException:
            if job.begun and args.output and job.totals.rows:
                print(f"{job.totals.rows} rows are kept in {job.writer.place}", file=sys.stderr)
            raise
    print(job.totals, file=sys.stderr)


class Run:
    """Nothing is written or changed before the first result has come."""

    def __init__(self, args: argparse.Namespace, source: Input, stack: ExitStack) -> None:
        self.args, self.source, self.stack = args, source, stack
        self.error_field = source.layout.error_field
        self.writer, self.totals, self.begun = self._writer(), Totals(), False
        self.stored: record.Record | None = None
        self.page: Page | None = None

    def run(self) -> None:
        args = self.args
        if args.resume and (stored := self.writer.record()):
            record.check(stored, args)
            self.stored = stored
        # A resumed run may hold rows that were skipped before.
        count = runs.survey(self.source, self.writer, args.skip_errors or args.resume)
        todo = self.source.read()
        if args.resume:
            self.totals.add(resume.matched(self.writer, todo, args, self.error_field))
        first = next(todo, None)
        if args.resume:
            self.writer.check_rest(first)
        if first is None and not self.totals.rows:
            raise ValueError("the input has no items")
        if first and first.error and (first.ends_run or not args.skip_errors):
            raise first.failure
        if first and self.totals.rows and not self.stored:
            print("warning: the output has no record of its model and options", file=sys.stderr)

        if args.url:
            served: Served = Remote(args.url, args.api_key, args.retries)
            asyncio.run(self._score(served, first, todo, count))
        elif first or args.html:
            engine = self.stack.enter_context(started(args.model, args.verbose, args.sglang_flags))
            engine.loop.run_until_complete(self._score(Local(engine), first, todo, count))
        if not self.totals.items and self.writer.replaces:
            raise ValueError("no row could be scored, so the earlier output stays")
        if not self.begun:
            self._begin_output(None, ())
        self.writer.finish()
        if self.page:
            self.page.finish(str(self.totals))

    def _writer(self) -> Any:
        args = self.args
        if not args.output:
            return (table.Writer if args.table else jsonl.Stream)(self.error_field, self.stack)
        return runs.file_writer(args, self.error_field, self.stack)

    async def _score(
        self, served: Served, first: Line | None, todo: Iterator[Line], count: int | None
    ) -> None:
        known = self.stored["model"] if self.stored else None
        scorer = Scorer(served, self.args, flags.options(self.args), known)
        if first is None:
            with suppress(ConnectionError):  # a finished run needs no server
                await scorer.identify()
            await self._begin(served, scorer, ())
            return
        with tqdm(total=count, initial=self.totals.rows, unit=" items", leave=False) as progress:
            async with aclosing(scorer.stream(itertools.chain([first], todo))) as scored:
                async for lines in scored:
                    if not self.begun:
                        await self._begin(served, scorer, first.columns)
                    await asyncio.to_thread(self._write, lines)
                    progress.update(len(lines))

    async def _begin(self, served: Served, scorer: Scorer, columns: Sequence[str]) -> None:
        if self.args.html:
            await self._begin_page(served, scorer)
        self._begin_output(scorer.model, columns)

    def _begin_output(self, model: Any, columns: Sequence[str]) -> None:
        new = self.stored or record.new(self.args, columns, unrecorded_rows=self.totals.rows)
        self.writer.begin(new | {"model": new["model"] or model})
        self.begun = True

    async def _begin_page(self, served: Served, scorer: Scorer) -> None:
        """It starts with the results that are kept from an earlier run."""
        model = (scorer.model or {}).get("name", self.args.url)
        self.page = Page(self.args.html, served, runs.title_of(self.source), model, self.stack)
        rows = map(without_nulls, self.writer.earlier() if self.totals.rows else ())
        kept = (resume.restore(self.source.line(Row("", r)), r, self.error_field) for r in rows)
        for lines in calls.split(kept, lambda line: calls.size(line.fields)):
            await scorer.add_sequences(lines)
            self.page.write(lines)

    def _write(self, lines: list[Line]) -> None:
        self.writer.write(lines)
        self.totals.add(lines)
        if self.page:
            self.page.write(lines)
