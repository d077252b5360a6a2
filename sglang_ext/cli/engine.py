"""The Engine of a command that is given a model."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from sglang_ext.srt import compat


def add_verbose_flag(parser: Any) -> None:
    parser.add_argument(
        "--verbose", action="store_true", help="show SGLang's own log (default: only if it fails)"
    )


def parse_with_sglangs_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> argparse.Namespace:
    """Those go to `sglang_flags`. Only SGLang knows how many values each takes."""
    args, unknown = parser.parse_known_intermixed_args(arguments)
    names = dict.fromkeys(word.partition("=")[0] for word in unknown if word.startswith("--"))
    if not names:
        return parser.parse_intermixed_args(arguments)
    if args.url:
        parser.error(f"unrecognized arguments: {' '.join(names)} (SGLang's flags need --model)")
    theirs = argparse.ArgumentParser(prog=parser.prog, usage=argparse.SUPPRESS)
    with _silenced():
        _server_args().ServerArgs.add_cli_args(theirs)
    known = {name: action for action in theirs._actions for name in action.option_strings}
    for name in names:
        matches = {a for full, a in known.items() if full.startswith(name)}
        if action := known.get(name) or (len(matches) == 1 and matches.pop()):
            parser.add_argument(name, nargs=action.nargs, action=_PassOn, dest="sglang_flags")
    args = parser.parse_intermixed_args(arguments)
    theirs.parse_args(["--model-path", args.model, *args.sglang_flags])
    return args


class _PassOn(argparse.Action):
    def __call__(self, parser: Any, args: Any, values: Any, name: str | None = None) -> None:
        values = [values] if isinstance(values, str) else values or []
        args.sglang_flags = [*args.sglang_flags, name, *values]


def _server_args() -> Any:
    """SGLang's module, once the plugin has added its own choices to it."""
    compat.require()
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    return server_args


def tokenizer_of(model: str, flags: Sequence[str]) -> Any:
    """The one that its Engine would load."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tokenizer-path", default=model)
    parser.add_argument("--revision")
    parser.add_argument("--trust-remote-code", action="store_true")
    own, _ = parser.parse_known_args(flags)
    with _silenced():
        _server_args()
        from sglang_ext.srt.compat.api import get_tokenizer

        return get_tokenizer(
            own.tokenizer_path,
            trust_remote_code=own.trust_remote_code,
            tokenizer_revision=own.revision,
        )


@contextmanager
def started(model: str, verbose: bool = False, flags: Sequence[str] = ()) -> Iterator[Any]:
    """`flags` are SGLang's. It never prints to standard output, which may carry results."""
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

                given = ["--model-path", model, "--log-level", "error", *flags]
                engine = sglang.Engine(server_args=_server_args().prepare_server_args(given))
        except Exception:
            if log:
                log.seek(0)
                sys.stderr.write(log.read())
            raise
        stack.callback(engine.shutdown)
        yield engine


@contextmanager
def _silenced() -> Iterator[None]:
    """SGLang warns of much as it is imported."""
    with (
        open(os.devnull, "w") as null,
        _redirected(1, null.fileno()),
        _redirected(2, null.fileno()),
    ):
        yield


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
