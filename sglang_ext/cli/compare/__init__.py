"""`sglang-ext compare`: how far one model's next-token distributions lie from another's."""

import argparse
import shlex
from typing import Any

from sglang_ext.cli import flags
from sglang_ext.cli.engine import Target
from sglang_ext.data.write import Writing


def add_command(commands: Any) -> None:
    parser = commands.add_parser("compare", help="compare two models", description=__doc__)
    parser.add_argument("reference", metavar="REFERENCE", help="a model's name or folder, or a URL")
    parser.add_argument("other", metavar="OTHER", help="the same, with the same tokenizer")
    flags.add_input(parser)

    group = parser.add_argument_group(
        "models", "SGLang's own flags work too, for both models, such as --tp-size 2."
    )
    for flag in "--reference-flags", "--other-flags":
        usage = f'for that model alone, as in {flag}="--quantization fp8"'
        group.add_argument(flag, type=shlex.split, default=[], metavar="FLAGS", help=usage)
    flags.add_connection(group)

    add = (group := parser.add_argument_group("comparing")).add_argument
    add("--top-k", type=int, metavar="K", help="give the lower bound from the reference's top K")
    add("--head-device", metavar="DEVICE", help="where KL is computed (default: a GPU, if any)")
    flags.add_spans(group)

    add = (group := parser.add_argument_group("output")).add_argument
    add("--json", action="store_true", help="print the summary as JSON")
    add("--output", metavar="OUT", help="each row with its tokens' KL: JSON Lines, or OUT.parquet")
    flags.add_output(group, "comparison", "KL")
    parser.set_defaults(run=command, sglang_flags=[])


def command(args: argparse.Namespace) -> None:
    flags.check(args, least_top_k=1)
    source = flags.input_of(args)
    reference = _target(args, args.reference, args.reference_flags)
    other = _target(args, args.other, args.other_flags)
    if args.sglang_flags and reference.url and other.url:
        raise ValueError(f"{args.sglang_flags[0]} needs a model that is given by its name")
    from sglang_ext.cli.compare.run import Comparing, compare  # it loads torch

    comparing, writing = flags.options(Comparing, args), flags.options(Writing, args)
    totals = compare(source, reference, other, comparing, writing)
    print(totals.as_json() if args.json else totals)


def _target(args: argparse.Namespace, name: str, own_flags: list[str]) -> Target:
    url = name if name.startswith(("http://", "https://")) else None
    if url and own_flags:
        raise ValueError(f"{name} is running already, and takes no flags")
    all_flags = args.sglang_flags + own_flags
    return flags.options(Target, args, model=name, url=url, sglang_flags=all_flags)
