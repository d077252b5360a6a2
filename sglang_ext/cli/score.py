"""`sglang-ext score`: a data set in, and its rows out, each with its results."""

import argparse
import os
import sys
from contextlib import ExitStack, closing, suppress
from typing import Any

from sglang_ext.cli import flags
from sglang_ext.cli.engine import Target
from sglang_ext.data.read import Input, files
from sglang_ext.data.score import Scoring, scored
from sglang_ext.data.witness import Witness
from sglang_ext.data.write import Output, Writing, resume
from sglang_ext.data.write.html import Page
from sglang_ext.data.write.terminal import Terminal
from sglang_ext.data.write.writer import ScoreTotals, Writer


def add_command(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a data set", description=__doc__)
    flags.add_score(parser)
    parser.set_defaults(run=run, sglang_flags=[])


def run(args: argparse.Namespace) -> None:
    has_folder = bool(args.output) and _is_folder(args.output)
    flags.check(args, least_top_k=0, has_folder=has_folder)
    has_sums = args.no_arrays or args.choices or args.choices_field
    for is_wrong, cause in (
        (
            args.table and args.output,
            "--table prints its results, and cannot be combined with --output",
        ),
        (args.json and not args.output, "--json needs --output"),
        (args.shard and not has_folder, "--shard needs a folder as --output, such as out/"),
        (args.html and has_sums, "--html needs each token, so neither --no-arrays nor choices"),
        (has_folder and (args.html or args.limit), "--html and --limit need a file as --output"),
    ):
        if is_wrong:
            raise ValueError(cause)
    top_k = (flags.PAGE_TOP_K if args.html else 0) if args.top_k is None else args.top_k
    target, scoring = flags.options(Target, args), flags.options(Scoring, args, top_k=top_k)
    source, writing = flags.input_of(args), flags.options(Writing, args)
    if has_folder:
        from sglang_ext.cli.shards import Worker  # pyarrow is slow to load

        totals = Worker(source, target, scoring, writing).run()
    else:
        totals = score(source, target, scoring, writing, args.table)
    print(totals.as_json()) if args.json else print(totals, file=sys.stderr)


def _is_folder(name: str) -> bool:
    is_remote = "://" in name and files.suffix(name) not in files.FORMATS
    return name.endswith("/") or os.path.isdir(name) or is_remote


def score(
    source: Input, target: Target, scoring: Scoring, writing: Writing, table: bool
) -> ScoreTotals:
    options, fields = resume.as_flags(scoring, source.layout), scoring.call_fields()
    run: dict[str, Any] = {"model": None, "loaded": target.loaded, "options": options}
    totals = ScoreTotals(source)
    with ExitStack() as stack:
        output = Output(writing, source, scoring.blank(source.layout), totals, stack)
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
