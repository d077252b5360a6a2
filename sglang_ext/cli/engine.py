"""What a command scores with: a running server, or an Engine that it starts."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from sglang_ext.client.client import Client, check_model
from sglang_ext.client.http import RETRIES
from sglang_ext.srt import compat, engines


def add_flags(parser: Any) -> None:
    flag = parser.add_argument
    flag("--api-key", metavar="KEY", help="the server's key (default: $SGLANG_API_KEY)")
    flag("--verbose", action="store_true", help="show SGLang's own log (default: only if it fails)")


@dataclass(frozen=True)
class Target:
    """A running server's `url`, or else a `model` to load, under the names of their flags."""

    model: str
    url: str | None = None
    api_key: str | None = None
    retries: int = RETRIES
    concurrency: int = 8
    any_model: bool = False
    verbose: bool = False
    sglang_flags: Sequence[str] = ()

    @property
    def loaded(self) -> str | None:
        """The name that its Engine will give the model."""
        if self.url:
            return None
        return os.path.realpath(self.model) if os.path.exists(self.model) else self.model

    def check_loaded(self, earlier: str | None) -> None:
        """Refuse another model than that of the earlier results, before it takes time to load."""
        if earlier and self.loaded and not self.any_model:
            check_model({"name": earlier}, {"name": self.loaded})

    def connect(self, earlier: dict[str, Any] | None, stack: ExitStack) -> Client:
        """Return a client that holds each reply against the model of the `earlier` results."""
        engine = started(self.model, self.verbose, self.sglang_flags)
        client = Client(self.url or stack.enter_context(engine), self.api_key, self.retries)
        client.same_model, client.model = not self.any_model, earlier
        return client


def parse_with_sglangs_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> argparse.Namespace:
    """Return our flags, with SGLang's in `sglang_flags`. Only it knows their count of values."""
    args, unknown = parser.parse_known_intermixed_args(arguments)
    names = dict.fromkeys(word.partition("=")[0] for word in unknown if word.startswith("--"))
    if not names:
        return parser.parse_intermixed_args(arguments)
    if getattr(args, "url", None):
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
    theirs.parse_args(["--model-path", "any", *args.sglang_flags])
    return args


class Once(argparse.Action):
    """Stores a flag's value. argparse's own action lets a second value replace the first."""

    def __call__(self, parser: Any, args: Any, values: Any, name: str | None = None) -> None:
        if name and self in (given := vars(args).setdefault("given", set())):
            parser.error(f"{name} takes one value, and is given twice")
        elif name:
            given.add(self)
        self.store(args, values, name)

    def store(self, args: Any, values: Any, name: str | None) -> None:
        setattr(args, self.dest, values)


class _PassOn(Once):
    def store(self, args: Any, values: Any, name: str | None) -> None:
        values = [values] if isinstance(values, str) else values or []
        args.sglang_flags = [*args.sglang_flags, name, *values]


def _server_args() -> Any:
    """Return SGLang's module, once the plugin has added its own choices to it."""
    compat.require()
    from sglang.srt import plugins, server_args

    plugins.load_plugins()
    return server_args


def tokenizer_of(model: str, flags: Sequence[str]) -> Any:
    """Return the tokenizer that the model's Engine would load."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--tokenizer-path", default=model)
    parser.add_argument("--revision", dest="tokenizer_revision")
    parser.add_argument("--trust-remote-code", action="store_true")
    own = vars(parser.parse_known_args(flags)[0])
    with _silenced():
        _server_args()
        from sglang_ext.srt.compat.api import get_tokenizer

        return get_tokenizer(own.pop("tokenizer_path"), **own)


@contextmanager
def started(model: str, verbose: bool = False, flags: Sequence[str] = ()) -> Iterator[Any]:
    """Yield an Engine with these flags of SGLang's. It keeps off standard output, for results."""
    compat.require()
    print(f"Loading {model}", file=sys.stderr)
    with ExitStack() as stack:
        stack.enter_context(_redirected([1], to=2))
        log = None if verbose else stack.enter_context(_log_for_failures())
        try:
            # SGLang's processes keep the streams that they are started with.
            with _redirected([1, 2], to=log.fileno() if log else 2):
                given = ["--model-path", model, "--log-level", "error", *flags]
                args = _server_args().prepare_server_args(given)
                args.custom_sigquit_handler = _child_failed  # SGLang's own kills this process
                engine = engines.start(server_args=args)
        except Exception as error:
            if log:
                log.seek(0)
            sys.stderr.write(said := log.read() if log else "")
            cause = [error, *re.findall(r"^[\w.]*(?:Error|Exception): (.+)", said, re.M)][-1]
            raise RuntimeError(f"SGLang could not load {model}: {cause}") from error
        stack.callback(engine.shutdown)
        yield engine


def _child_failed(*_: object) -> None:
    raise RuntimeError("one of its processes failed")


@contextmanager
def _silenced() -> Iterator[None]:
    """SGLang warns of much as it is imported."""
    with open(os.devnull, "w") as null, _redirected([1, 2], to=null.fileno()):
        yield


@contextmanager
def _redirected(streams: list[int], to: int) -> Iterator[None]:
    with ExitStack() as undo:
        for stream in streams:
            undo.callback(os.close, saved := os.dup(stream))
            undo.callback(_point, stream, saved)
            _point(stream, to)
        yield


def _point(stream: int, target: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(target, stream)


@contextmanager
def _log_for_failures() -> Iterator[IO[str]]:
    """Yield a file that is printed if this process is killed.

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
