"""The `sglang-ext` command."""

import argparse
from collections.abc import Sequence

from sglang_ext.cli import score


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sglang-ext", description="Fast logprobs on SGLang.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    score.add_command(commands)
    args = parser.parse_args(arguments)
    try:
        args.run(args)
    except (ValueError, OSError, RuntimeError) as error:
        parser.exit(1, f"sglang-ext: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
