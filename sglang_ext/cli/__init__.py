"""The `sglang-ext` command."""

import argparse
import threading
from collections.abc import Sequence

from tqdm import tqdm

from sglang_ext.cli import doctor, eval, score


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="sglang-ext", description="Fast logprobs on SGLang.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    score.add_command(commands)
    eval.add_command(commands)
    doctor.add_command(commands)
    args = parser.parse_args(arguments)
    # tqdm's own lock spans processes, and prints a traceback after an Engine's shutdown.
    tqdm.set_lock(threading.RLock())
    try:
        args.run(args)
    except (ValueError, OSError, RuntimeError) as error:
        parser.exit(1, f"sglang-ext: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
