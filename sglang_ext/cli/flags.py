"""The flags of `sglang-ext score`, some shared with `compare`, and the checks before a run."""

import argparse
import itertools
import os
from typing import Any

from sglang_ext import remote
from sglang_ext.api.scoring import MAX_TOP_K, parse_request
from sglang_ext.cli import engine, sources, tables, text
from sglang_ext.cli.layouts import Layout
from sglang_ext.cli.lines import Input
from sglang_ext.cli.readers import Reading

DEFAULT_MODEL = "openai-community/gpt2"
_PAGE_TOP_K = 5


def add(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    group = parser.add_argument_group(
        "model", "With --model, SGLang's own flags work too, such as --tp-size 2 --dp-size 4."
    )
    flag = group.add_mutually_exclusive_group().add_argument
    flag(
        "--model",
        "--model-path",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="to load (default: %(default)s)",
    )
    flag("--url", help="a running server")
    flag = group.add_argument
    flag("--lora-path", metavar="NAME", help="an adapter that the server has loaded")
    flag("--any-model", action="store_true", help="go on if the model differs from the earlier one")
    add_connection(group)

    flag = (group := parser.add_argument_group("scoring")).add_argument
    flag(
        "--top-k",
        type=int,
        metavar="K",
        help=f"also give the K likeliest tokens (default: 0, or {_PAGE_TOP_K} with --html)",
    )
    flag("--candidate-ids", type=ids, metavar="ID,ID", help="also score these at each position")
    flag("--entropy", action="store_true", help="also give the entropy at each position")
    flag("--ranks", action="store_true", help="also give each token's rank")
    flag("--input-ids", action="store_true", help="also give all ids, and the scored positions")
    flag("--hidden-states", action="store_true", help="also give the head's input for each token")
    flag("--temperature", type=float, default=1.0, metavar="T", help="divides the logits")
    flag("--guidance-scale", type=float, default=1.0, metavar="S", help="score under guidance")
    add_spans(group)

    flag = parser.add_argument_group("output").add_argument
    flag("--output", metavar="OUT", help="JSON Lines, or OUT.parquet (default: standard output)")
    flag("--score-field", default="score", metavar="NAME", help="of a result (default: score)")
    flag("--skip-errors", action="store_true", help="give null to a row that cannot be scored")
    flag("--table", action="store_true", help="print a short table in place of JSON Lines")
    flag("--resume", action="store_true", help="keep the results in OUT, and score the rest")
    flag("--html", metavar="PAGE", help="also write a page of tokens coloured by logprob")


def add_input(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("input").add_argument
    flag(
        "files",
        nargs="*",
        metavar="FILE",
        help="files, folders or globs of JSON Lines, JSON arrays, Parquet, CSV, TSV or text "
        "(default: standard input)",
    )
    flag("--field", action="append", metavar="NAME", help="a column to score; may be repeated")
    flag("--context-field", metavar="NAME", help="the column that comes before it")
    flag("--format", choices=sorted({*sources.FORMATS.values()}), help="(default: by the suffix)")
    flag("--encoding", default="utf-8", metavar="NAME", help="if there is no BOM (default: utf-8)")
    flag("--delimiter", metavar="CHAR", help="between the cells of a CSV (default: detected)")
    flag("--skip-lines", type=int, metavar="N", help="above a CSV's header (default: detected)")
    flag("--no-quotes", action="store_true", help='in a CSV or TSV, " is an ordinary character')


def add_connection(group: Any) -> None:
    flag = group.add_argument
    flag(
        "--api-key",
        default=os.environ.get("SGLANG_API_KEY"),
        metavar="KEY",
        help="the server's key (default: $SGLANG_API_KEY)",
    )
    flag("--concurrency", type=int, default=8, metavar="N", help="calls in flight (default: 8)")
    flag(
        "--retries",
        type=int,
        default=remote.RETRIES,
        metavar="N",
        help="of a call, if the server is away or busy (default: %(default)s)",
    )
    engine.add_verbose_flag(group)


def add_spans(group: Any) -> None:
    """Which tokens are scored, and what they see."""
    flag = group.add_argument
    flag(
        "--scored-turns",
        choices=["all", "last"],
        help="of a conversation (default: all, or the last for chosen and rejected)",
    )
    flag("--stride", type=int, metavar="N", help="score long items in windows, N tokens apart")
    flag("--window", type=int, metavar="N", help="for --stride (default: the context window)")


def ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of each call."""
    fields = {
        "top_k": args.top_k,
        "candidate_ids": args.candidate_ids,
        "return_entropy": args.entropy,
        "return_ranks": args.ranks,
        "return_input_ids": args.input_ids,
        "scored_turns": args.scored_turns or "all",
        "temperature": args.temperature,
        "guidance_scale": args.guidance_scale,
        "lora_path": args.lora_path,
    }
    if args.hidden_states:  # an older server knows no such field
        fields["return_hidden_states"] = True
    parse_request({"items": [{"continuation": "any"}], **fields})
    return fields


def complete(args: argparse.Namespace) -> None:
    """Fill in the defaults that depend on other flags, and check all."""
    if args.top_k is None:
        args.top_k = _PAGE_TOP_K if args.html else 0
    args.field = list(dict.fromkeys(args.field or ()))
    text.encoding(args.encoding)
    for problem, found in {
        f"--top-k must be between 0 and {MAX_TOP_K}": not 0 <= args.top_k <= MAX_TOP_K,
        "--stride must be at least 1": args.stride is not None and args.stride < 1,
        "--concurrency must be at least 1": args.concurrency < 1,
        "--retries must be at least 0": args.retries < 0,
        "--skip-lines must be at least 0": (args.skip_lines or 0) < 0,
        "--score-field must not be empty": not args.score_field,
        "--window needs --stride": args.window is not None and args.stride is None,
        "--table prints its results, and cannot be combined with --output": args.table
        and args.output,
        "--resume needs --output": args.resume and not args.output,
    }.items():
        if found:
            raise ValueError(problem)
    for flag, path in _outputs(args).items():
        if "://" in path:
            raise ValueError(f"{flag} must be a local file")
        if os.path.isdir(path):
            raise ValueError(f"{flag}: {path} is a folder")
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.exists(path) and not os.access(folder, os.W_OK):
            raise ValueError(f"{flag}: the folder {folder} is missing, or cannot be written to")
    if (suffix := sources.suffix(args.output or "")) in (".csv", ".tsv", *sources.UNREADABLE):
        raise ValueError(
            f"--output: results hold arrays, so write .jsonl or .parquet, not {suffix}"
        )


def input_of(args: argparse.Namespace) -> Input:
    outputs = _outputs(args)
    found = sources.find(args.files or ["-"], args.format, outputs.values())
    inputs = [("the input", "/dev/stdin" if s.path == "-" else s.path) for s in found]
    pairs = itertools.product(inputs, outputs.items()), itertools.combinations(outputs.items(), 2)
    for (first, one), (second, other) in itertools.chain(*pairs):
        if _same_file(one, other):
            raise ValueError(f"{second} would overwrite {first}")
    layout = Layout(args.field, args.context_field, args.score_field, args.scored_turns)
    delimiter = "\t" if args.delimiter in ("tab", "\\t") else args.delimiter
    table = tables.Options(layout.columns, delimiter, args.skip_lines, not args.no_quotes)
    return Input(found, Reading(args.encoding, [*args.field, "text"][0], table), layout)


def _outputs(args: argparse.Namespace) -> dict[str, str]:
    return {flag: path for flag, path in (("--output", args.output), ("--html", args.html)) if path}


def _same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)
