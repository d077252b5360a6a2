"""`sglang-ext score`: a file of items in, a line of JSON per item out."""

import argparse
import itertools
import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import orjson
from tqdm import tqdm

from sglang_ext.cli import lines
from sglang_ext.client import Score, score
from sglang_ext.protocol import MAX_TOP_K

DEFAULT_MODEL = "openai-community/gpt2"
# Calls grow from the first size to the last, or to about this much text: progress shows early,
# and a GPU still gets full batches.
_FIRST_CALL, _LARGEST_CALL, _CALL_BYTES = 8, 512, 1 << 20


def add_command(commands: Any) -> None:
    parser = commands.add_parser("score", help="score a file of items", description=__doc__)
    parser.add_argument(
        "file",
        nargs="?",
        default="-",
        metavar="FILE",
        help="JSON Lines, or plain text with an item on each line (default: standard input)",
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="a model to load (default: %(default)s)",
    )
    target.add_argument("--url", help="a running server")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("SGLANG_API_KEY"),
        metavar="KEY",
        help="the server's key (default: $SGLANG_API_KEY)",
    )
    parser.add_argument(
        "--top-k",
        type=int,
        default=0,
        metavar="K",
        help="also give the K likeliest tokens at each position",
    )
    parser.add_argument("--output", metavar="OUT", help="where to write (default: standard output)")
    parser.set_defaults(run=run)


@dataclass
class Totals:
    items: int = 0
    tokens: int = 0
    greedy: int = 0
    logprob: float = 0.0

    def add(self, result: Score) -> None:
        self.items += 1
        self.tokens += len(result.token_ids)
        self.greedy += result.is_greedy
        self.logprob += result.sum_logprob

    def __str__(self) -> str:
        loss = -self.logprob / self.tokens
        perplexity = math.exp(loss) if loss < 700 else math.inf
        return (
            f"{self.items} items, {self.tokens} tokens, perplexity {perplexity:.3f} per token, "
            f"greedy accuracy {self.greedy / self.items:.4f} ({self.greedy} of {self.items})"
        )


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.top_k <= MAX_TOP_K:
        raise ValueError(f"--top-k must be between 0 and {MAX_TOP_K}")
    # tqdm's own lock spans processes, and prints a traceback after the Engine's shutdown.
    tqdm.set_lock(threading.RLock())
    piped, totals = args.file == "-", Totals()
    with ExitStack() as stack:
        source = stack.enter_context(
            open(0 if piped else args.file, encoding="utf-8-sig", closefd=not piped)
        )
        if (
            args.output
            and os.path.exists(args.output)
            and os.path.samestat(os.fstat(source.fileno()), os.stat(args.output))
        ):
            raise ValueError("--output would overwrite the input")
        count = None
        if source.seekable():  # a bad line then shows before the model loads
            count = sum(1 for _ in lines.read(source, args.file))
            source.seek(0)
        calls = _calls(lines.read(source, args.file))
        if (first := next(calls, None)) is None:
            raise ValueError("the input has no items")
        sink = stack.enter_context(open(args.output or os.dup(1), "wb"))
        target = args.url or stack.enter_context(_engine(args.model))
        progress = stack.enter_context(tqdm(total=count, unit=" items", leave=False))
        for call in itertools.chain([first], calls):
            for line, result in zip(call, _score(target, call, args), strict=True):
                fields = {name: value for name, value in vars(result).items() if value is not None}
                options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
                sink.write(orjson.dumps(line.fields | {"score": fields}, option=options))
                totals.add(result)
            with tqdm.external_write_mode():
                sink.flush()
            progress.update(len(call))
    print(totals, file=sys.stderr)


def _calls(items: Iterator[lines.Line]) -> Iterator[list[lines.Line]]:
    call: list[lines.Line] = []
    limit, size = _FIRST_CALL, 0
    for line in items:
        call.append(line)
        size += len(orjson.dumps(line.item))
        if len(call) == limit or size >= _CALL_BYTES:
            yield call
            call, limit, size = [], min(2 * limit, _LARGEST_CALL), 0
    if call:
        yield call


def _score(target: Any, call: list[lines.Line], args: argparse.Namespace) -> list[Score]:
    try:
        return score(target, [line.item for line in call], top_k=args.top_k, api_key=args.api_key)
    except ValueError as error:
        named = re.sub(
            r"^items\[(\d+)\](\.|: )", lambda m: f"line {call[int(m[1])].number}: ", str(error)
        )
        raise ValueError(named) from None


@contextmanager
def _engine(model: str) -> Iterator[Any]:
    """An Engine whose processes print to standard error: standard output may carry results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        print(f"Loading {model}", file=sys.stderr)
        import sglang

        engine = sglang.Engine(model_path=model)
        try:
            yield engine
        finally:
            engine.shutdown()
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
