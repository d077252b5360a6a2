"""`sglang-ext compare`: how far one model's next-token distributions lie from another's."""

import argparse
import shlex
from typing import Any

from sglang_ext.api.scoring import MAX_TOP_K
from sglang_ext.cli import flags


def add_command(commands: Any) -> None:
    parser = commands.add_parser("compare", help="compare two models", description=__doc__)
    parser.add_argument("reference", metavar="REFERENCE", help="a model's name or folder, or a URL")
    parser.add_argument("other", metavar="OTHER", help="the same, with the same tokenizer")
    flags.add_input(parser)

    group = parser.add_argument_group(
        "models", "SGLang's own flags work too, for both models, such as --tp-size 2."
    )
    for name in "reference", "other":
        group.add_argument(
            f"--{name}-flags", type=shlex.split, default=[], metavar="FLAGS",
            help=f'for that model alone, as in --{name}-flags="--quantization fp8"',
        )  # fmt: skip
    flags.add_connection(group)

    flag = (group := parser.add_argument_group("comparing")).add_argument
    flag("--top-k", type=int, metavar="K", help="give the lower bound from the reference's top K")
    flag("--head-device", metavar="DEVICE", help="where KL is computed (default: a GPU, if any)")
    flags.add_spans(group)

    flag = parser.add_argument_group("output").add_argument
    flag("--json", action="store_true", help="print the summary as JSON")
    flag("--output", metavar="OUT", help="each row with its tokens' KL: JSON Lines, or OUT.parquet")
    flag("--score-field", default="comparison", metavar="NAME", help="(default: comparison)")
    flag("--skip-errors", action="store_true", help="leave out a row that cannot be scored")
    flag("--html", metavar="PAGE", help="also write a page of tokens coloured by KL")
    parser.set_defaults(
        run=run, sglang_flags=[], url=None, model="any", table=False, resume=False, any_model=False
    )


def run(args: argparse.Namespace) -> None:
    args.bound_k = args.top_k
    if args.top_k is not None and not 1 <= args.top_k <= MAX_TOP_K:
        raise ValueError(f"--top-k must be between 1 and {MAX_TOP_K}")
    flags.complete(args)
    source = flags.input_of(args)
    from sglang_ext.cli.compare.passes import compare  # it loads torch

    summary = compare(args, source)
    print(summary.as_json() if args.json else summary)
