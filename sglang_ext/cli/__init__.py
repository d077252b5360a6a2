"""The `sglang-ext` command."""

import argparse
import sys
import threading
from collections.abc import Sequence
from importlib.metadata import version

from tqdm import tqdm

from sglang_ext.cli import compare, doctor, engine, eval, score


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sglang-ext", description="Fast logprobs on SGLang.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('sglang-ext')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    score.add_command(commands)
    compare.add_command(commands)
    eval.add_command(commands)
    doctor.add_command(commands)
    arguments = sys.argv[1:] if arguments is None else arguments
    # tqdm's own lock spans processes, and prints a traceback after an Engine's shutdown.
    tqdm.set_lock(threading.RLock())
    try:
        if arguments and arguments[0] in ("score", "compare"):
            args = engine.parse_with_sglangs_flags(commands.choices[arguments[0]], arguments[1:])
        else:
            args = parser.parse_args(arguments)
        args.run(args)
    except (ValueError, OSError, RuntimeError) as error:
        parser.exit(1, f"sglang-ext: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
