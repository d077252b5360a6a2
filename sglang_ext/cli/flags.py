"""The flags of `score`, some shared with `compare`, and the frozen options that they become."""

import argparse
import dataclasses
import itertools
import os
import re
from typing import Any, TypeVar

from sglang_ext.api.scoring import MAX_TOP_K
from sglang_ext.cli import engine
from sglang_ext.client.http import RETRIES
from sglang_ext.data.read import Input, decoding, files
from sglang_ext.data.read.formats import Reading
from sglang_ext.data.read.layouts import Layout

T = TypeVar("T")

DEFAULT_MODEL = "openai-community/gpt2"
PAGE_TOP_K = 5
_LEAST = {"stride": 1, "concurrency": 1, "retries": 0, "skip_lines": 0, "limit": 1, "max_tokens": 1}
_NEEDS = {"window": "stride", "resume": "output"}


def add_score(parser: argparse.ArgumentParser) -> None:
    flag = add_input(parser)
    flag("--choices", metavar="A,B,C", help="score each of these texts after the context")
    flag("--choices-field", metavar="NAME", help="the same, for a column with a list of texts")
    group = parser.add_argument_group(
        "model", "With --model, SGLang's own flags work too, such as --tp-size 2 --dp-size 4."
    )
    flag = group.add_mutually_exclusive_group().add_argument
    usage = "to load (default: %(default)s)"
    flag("--model", "--model-path", default=DEFAULT_MODEL, metavar="NAME", help=usage)
    flag("--url", help="a running server")
    group.add_argument("--lora-path", metavar="NAME", help="an adapter that the server has loaded")
    add_connection(group)

    flag = (group := parser.add_argument_group("scoring")).add_argument
    usage = f"also give the K likeliest tokens (default: 0, or {PAGE_TOP_K} with --html)"
    flag("--top-k", type=int, metavar="K", help=usage)
    flag("--candidate-ids", type=ids, metavar="ID,ID", help="also score these at each position")
    flag("--entropy", action="store_true", help="also give the entropy at each position")
    flag("--ranks", action="store_true", help="also give each token's rank")
    flag("--input-ids", action="store_true", help="also give all ids, and the scored positions")
    flag("--hidden-states", action="store_true", help="also give the head's input for each token")
    flag("--temperature", type=float, default=1.0, metavar="T", help="divides the logits")
    flag("--guidance-scale", type=float, default=1.0, metavar="S", help="score under guidance")
    add_spans(group)

    flag = (group := parser.add_argument_group("output")).add_argument
    usage = "JSON Lines, OUT.parquet, or DIR/ for one file per input (default: standard output)"
    flag("--output", metavar="OUT", help=usage)
    flag("--shard", type=shard, metavar="I/N", help="only every Nth file, from I; needs DIR/")
    flag("--no-arrays", action="store_true", help="keep only each result's sum and length")
    flag("--json", action="store_true", help="print the summary as JSON; needs --output")
    flag("--table", action="store_true", help="print a short table in place of JSON Lines")
    add_output(group, "score", "logprob")


def add_input(parser: argparse.ArgumentParser) -> Any:
    """Call it first: each later flag may be given only once. Returns what adds more columns."""
    parser.register("action", None, engine.Once)
    flag = parser.add_argument_group("input").add_argument
    usage = "files, folders or globs of JSON Lines, JSON arrays, Parquet, Arrow, CSV, TSV or text"
    flag("files", nargs="*", metavar="FILE", help=f"{usage} (default: standard input)")
    flag("--split", metavar="NAME", help="of a folder from datasets' save_to_disk")
    flag("--limit", type=int, metavar="N", help="only the first N rows")
    flag("--format", choices=sorted({*files.FORMATS.values()}), help="(default: by the suffix)")
    flag("--encoding", default="utf-8", metavar="NAME", help="if there is no BOM (default: utf-8)")
    flag("--delimiter", type=character, metavar="CHAR", help="of a CSV (default: detected)")
    flag("--skip-lines", type=int, metavar="N", help="above a CSV's header (default: detected)")
    usage = 'whether " quotes a cell of a CSV or TSV (default: yes, unless it swallows rows)'
    flag("--quotes", action=argparse.BooleanOptionalAction, help=usage)

    flag = parser.add_argument_group("columns").add_argument
    flag("--field", action="append", metavar="NAME", help="a column to score; may be repeated")
    flag("--context-field", metavar="NAME", help='the column before it, or "" for none')
    flag("--template", metavar="T", help="the context, in Jinja over the columns: text or a file")
    flag("--chat", action="store_true", help="the context is a user's message")
    return flag


def add_connection(group: Any) -> None:
    flag = group.add_argument
    flag("--any-model", action="store_true", help="go on if a model differs from the earlier one")
    flag("--concurrency", type=int, default=8, metavar="N", help="calls in flight (default: 8)")
    usage = "of a call, if the server is away or busy (default: %(default)s)"
    flag("--retries", type=int, default=RETRIES, metavar="N", help=usage)
    engine.add_flags(group)


def add_spans(group: Any) -> None:
    """Add the flags that say which tokens are scored, and what they see."""
    flag = group.add_argument
    usage = "of a conversation (default: all that follow the prompt)"
    flag("--scored-turns", choices=["all", "last"], help=usage)
    flag("--max-tokens", type=int, metavar="N", help="only the first N scored tokens of an item")
    flag("--stride", type=int, metavar="N", help="score long items in windows, N tokens apart")
    flag("--window", type=int, metavar="N", help="for --stride (default: the context window)")


def add_output(group: Any, result: str, colour: str) -> None:
    flag = group.add_argument
    flag("--score-field", default=result, metavar="NAME", help=f"of a result (default: {result})")
    flag("--skip-errors", action="store_true", help="give null to a row that cannot be scored")
    flag("--resume", action="store_true", help="keep the results in OUT, and score the rest")
    flag("--html", metavar="PAGE", help=f"also write a page of tokens coloured by {colour}")


def ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 0 to N - 1")
    return int(found[1]), int(found[2])


def character(text: str) -> str:
    [found] = list("\t" if text in ("tab", "\\t") else text)
    return found


def options(kind: type[T], args: argparse.Namespace, **given: Any) -> T:
    """Return a dataclass of options, with each field from `given`, or else from its flag."""
    values, fields = vars(args) | given, dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: values[field.name] for field in fields if field.name in values})


def check(args: argparse.Namespace, least_top_k: int, has_folder: bool = False) -> None:
    """Refuse what is wrong with the shared flags, before anything is read or loaded."""
    decoding.encoding(args.encoding)
    if args.top_k is not None and not least_top_k <= args.top_k <= MAX_TOP_K:
        raise ValueError(f"--top-k must be between {least_top_k} and {MAX_TOP_K}")
    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}")
    for name, needed in _NEEDS.items():
        if getattr(args, name) and not getattr(args, needed):
            raise ValueError(f"--{name} needs --{needed}")
    for flag, path in () if has_folder else _outputs(args).items():
        if "://" in path:
            raise ValueError(f"{flag} must be a local file")
        if os.path.isdir(path) or path.endswith("/"):
            raise ValueError(f"{flag}: {path} is a folder")
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.exists(path) and not os.access(folder, os.W_OK):
            raise ValueError(f"{flag}: the folder {folder} is missing, or cannot be written to")


def input_of(args: argparse.Namespace) -> Input:
    outputs = _outputs(args)
    found = files.find(args.files or ["-"], args.format, outputs.values(), args.split)
    inputs = [("the input", "/dev/stdin" if file.path == "-" else file.path) for file in found]
    pairs = itertools.product(inputs, outputs.items()), itertools.combinations(outputs.items(), 2)
    for (first, one), (second, other) in itertools.chain(*pairs):
        if _same_file(one, other):
            raise ValueError(f"{second} would overwrite {first}")
    return Input(found, options(Reading, args), options(Layout, args), args.skip_errors, args.limit)


def _outputs(args: argparse.Namespace) -> dict[str, str]:
    return {flag: path for flag, path in (("--output", args.output), ("--html", args.html)) if path}


def _same_file(one: str, other: str) -> bool:
    """`other` may be a folder, which holds `one`."""
    if os.path.exists(one) and os.path.exists(other) and not os.path.isdir(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    one, other = (files.absolute(name, os.path.realpath) for name in (one, other))
    return f"{one}/".startswith(f"{other}/")
