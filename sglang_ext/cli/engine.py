"""The Engine of a command that is given a model."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from sglang_ext.srt import compat


def add_verbose_flag(parser: Any) -> None:
    parser.add_argument(
        "--verbose", action="store_true", help="show SGLang's own log (default: only if it fails)"
    )


@contextmanager
def started(model: str, verbose: bool = False, **options: Any) -> Iterator[Any]:
    """SGLang never prints to standard output, which may carry results."""
    compat.require()
    print(f"Loading {model}", file=sys.stderr)
    with ExitStack() as stack:
        stack.enter_context(_redirected(1, to=2))
        log = None if verbose else stack.enter_context(_log_for_failures())
        try:
            # SGLang's processes keep the streams that they are started with.
            with ExitStack() as starting:
                if log:
                    starting.enter_context(_redirected(1, to=log.fileno()))
                    starting.enter_context(_redirected(2, to=log.fileno()))
                import sglang

                engine = sglang.Engine(model_path=model, **options)
        except Exception:
            if log:
                log.seek(0)
                sys.stderr.write(log.read())
            raise
        stack.callback(engine.shutdown)
        yield engine


@contextmanager
def _redirected(stream: int, to: int) -> Iterator[None]:
    def point(target: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(target, stream)

    saved = os.dup(stream)
    point(to)
    try:
        yield
    finally:
        point(saved)
        os.close(saved)


@contextmanager
def _log_for_failures() -> Iterator[IO[str]]:
    """A file that is printed if this process is killed.

    When a scheduler fails, SGLang kills us and all our children. So an orphan waits for a line
    from us, and prints the file if none comes.
    """
    theirs, ours = os.pipe()
    with tempfile.TemporaryFile("a+", errors="replace") as log, open(ours, "w") as pipe:
        script = "exec 3<&0; (read -r _ <&3 || cat /dev/fd/4 >&2) 4>&1 &"
        subprocess.run(["sh", "-c", script], stdin=theirs, stdout=log, check=True)
        try:
            yield log
        finally:
            print(file=pipe, flush=True)
            os.close(theirs)
