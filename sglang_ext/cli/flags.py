"""The flags of `sglang-ext score`, and the checks that need no model."""

import argparse
import itertools
import os
from typing import Any

from sglang_ext.cli.engine import add_verbose_flag
from sglang_ext.protocol import MAX_TOP_K, parse_request

DEFAULT_MODEL = "openai-community/gpt2"
_PAGE_TOP_K = 5


def add(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("input").add_argument
    flag(
        "file",
        nargs="?",
        default="-",
        metavar="FILE",
        help="JSON Lines, Parquet, or text with an item on each line (default: standard input)",
    )
    flag("--field", metavar="NAME", help="the field or column to score (default: text)")
    flag("--encoding", default="utf-8", metavar="NAME", help="if there is no BOM (default: utf-8)")

    group = parser.add_argument_group("model")
    flag = group.add_mutually_exclusive_group().add_argument
    flag("--model", default=DEFAULT_MODEL, metavar="NAME", help="to load (default: %(default)s)")
    flag("--url", help="a running server")
    flag = group.add_argument
    flag(
        "--api-key",
        default=os.environ.get("SGLANG_API_KEY"),
        metavar="KEY",
        help="the server's key (default: $SGLANG_API_KEY)",
    )
    flag("--lora-path", metavar="NAME", help="an adapter that the server has loaded")
    add_verbose_flag(group)

    flag = parser.add_argument_group("scoring").add_argument
    flag(
        "--top-k",
        type=int,
        metavar="K",
        help=f"also give the K likeliest tokens (default: 0, or {_PAGE_TOP_K} with --html)",
    )
    flag("--candidate-ids", type=ids, metavar="ID,ID", help="also score these at each position")
    flag("--entropy", action="store_true", help="also give the entropy at each position")
    flag("--ranks", action="store_true", help="also give each token's rank")
    flag("--temperature", type=float, default=1.0, metavar="T", help="divides the logits")
    flag("--guidance-scale", type=float, default=1.0, metavar="S", help="score under guidance")
    flag("--stride", type=int, metavar="N", help="score long items in windows, N tokens apart")
    flag("--window", type=int, metavar="N", help="for --stride (default: the context window)")

    flag = parser.add_argument_group("output").add_argument
    flag("--output", metavar="OUT", help="JSON Lines, or OUT.parquet (default: standard output)")
    flag("--table", action="store_true", help="print a short table in place of JSON Lines")
    flag("--resume", action="store_true", help="keep the results in OUT, and score the rest")
    flag("--html", metavar="PAGE", help="also write a page of tokens coloured by logprob")


def ids(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of each call."""
    top_k = (_PAGE_TOP_K if args.html else 0) if args.top_k is None else args.top_k
    if not 0 <= top_k <= MAX_TOP_K:
        raise ValueError(f"--top-k must be between 0 and {MAX_TOP_K}")
    fields = {
        "top_k": top_k,
        "candidate_ids": args.candidate_ids,
        "return_entropy": args.entropy,
        "return_ranks": args.ranks,
        "temperature": args.temperature,
        "guidance_scale": args.guidance_scale,
        "lora_path": args.lora_path,
    }
    parse_request({"items": [{"continuation": "any"}], **fields})
    return fields


def check(args: argparse.Namespace) -> None:
    if args.stride is not None and args.stride < 1:
        raise ValueError("--stride must be at least 1")
    if args.window is not None and args.stride is None:
        raise ValueError("--window needs --stride")
    if args.table and args.output:
        raise ValueError("--table prints its results, and cannot be combined with --output")
    if args.resume and not args.output:
        raise ValueError("--resume needs --output")
    outputs = {"--output": args.output, "--html": args.html}
    for flag, path in outputs.items():
        if path and "://" in path:
            raise ValueError(f"{flag} must be a local file")
    files = {"the input": "/dev/stdin" if args.file == "-" else args.file} | outputs
    for (first, one), (second, other) in itertools.combinations(files.items(), 2):
        if one and other and _same_file(one, other):
            raise ValueError(f"{second} would overwrite {first}")


def _same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.isfile(one) and os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)
