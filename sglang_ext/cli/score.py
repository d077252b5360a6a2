"""`sglang-ext score`: a data set in, and its rows out, each with its results."""

import argparse
import sys
from contextlib import ExitStack, closing, suppress
from typing import Any

from sglang_ext.api.scoring import parse_request
from sglang_ext.cli import flags
from sglang_ext.cli.engine import Target
from sglang_ext.data.read import Input
from sglang_ext.data.score import Scoring, scored
from sglang_ext.data.witness import Witness
from sglang_ext.data.write import Output, Writing, resume
from sglang_ext.data.write.html import Page
from sglang_ext.data.write.terminal import Terminal
from sglang_ext.data.write.writer import ScoreTotals, Totals, Writer


def add_command(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a data set", description=__doc__)
    flags.add_score(parser)
    parser.set_defaults(run=run, sglang_flags=[])


def run(args: argparse.Namespace) -> None:
    flags.check(args, least_top_k=0)
    if args.table and args.output:
        raise ValueError("--table prints its results, and cannot be combined with --output")
    top_k = (flags.PAGE_TOP_K if args.html else 0) if args.top_k is None else args.top_k
    scoring = flags.options(Scoring, args, top_k=top_k)
    parse_request({"items": [{"continuation": "any"}], **scoring.call_fields()})
    target, writing = flags.options(Target, args), flags.options(Writing, args)
    print(score(flags.input_of(args), target, scoring, writing, args.table), file=sys.stderr)


def score(source: Input, target: Target, scoring: Scoring, writing: Writing, table: bool) -> Totals:
    options, fields = resume.as_flags(scoring, source.layout), scoring.call_fields()
    run: dict[str, Any] = {"model": None, "loaded": target.loaded, "options": options}
    with ExitStack() as stack:
        output = Output(writing, source, scoring.blank(), totals := ScoreTotals(), stack)
        earlier = output.record or run
        resume.check_options(earlier, options)
        target.check_loaded(earlier["loaded"])
        rows = output.remaining(fields)
        if not (output.first or target.url or writing.html):  # finished, so no model need load
            output.write([], run, None)
            return totals

        others: list[Writer] = []
        if not writing.output:
            others.append(Terminal(table, output.error_field, stack))
        client = target.connect(earlier["model"], stack)
        if writing.html:
            others.append(Page(writing.html, output, client, stack))
        if output.first:
            witness = Witness(output.sample)
            with closing(scored(rows, client, scoring, witness, target.concurrency)) as calls:
                output.write(calls, run, client, *others)
        else:
            with suppress(ConnectionError):  # a finished run checks its server, if that is there
                client.describe()
            output.write([], run, client, *others)
    return totals
