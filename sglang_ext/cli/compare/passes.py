"""The reference scores each row, and then the other model does.

Two Engines never run together: the reference's results wait in a temporary file. Beside a server,
rows go straight from one model to the other.
"""

import argparse
import asyncio
import pickle
import tempfile
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator
from contextlib import ExitStack, aclosing
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from sglang_ext.cli import record, runs
from sglang_ext.cli.compare import measures
from sglang_ext.cli.compare.models import Model
from sglang_ext.cli.compare.page import ALTERNATIVES, Compared, KlPage
from sglang_ext.cli.lines import Input, Line
from sglang_ext.cli.scorer import Scorer
from sglang_ext.client import Score

# For the lower bound, where a head cannot be had.
_DEFAULT_TOP_K = 100

Calls = AsyncGenerator[list[Line], None]


def compare(args: argparse.Namespace, source: Input) -> measures.Summary:
    with ExitStack() as stack:
        return Comparing(args, source, stack).run()


class Comparing:
    def __init__(self, args: argparse.Namespace, source: Input, stack: ExitStack) -> None:
        self.args, self.source, self.stack = args, source, stack
        self.writer = args.output and runs.file_writer(args, source.layout.error_field, stack)
        if (count := runs.survey(source, self.writer, args.skip_errors)) == 0:
            raise ValueError("the input has no items")
        self.count, self.totals = count, measures.Totals(stack)
        self.reference = Model(args.reference, args.reference_flags, args)
        self.other = Model(args.other, args.other_flags, args)
        if args.sglang_flags and self.reference.is_url and self.other.is_url:
            raise ValueError(f"{args.sglang_flags[0]} needs a model that is given by its name")
        if len({self.reference.checksum, self.other.checksum} - {None}) > 1:
            raise ValueError(f"{args.reference} and {args.other} have different tokenizers")
        self.waiting: dict[Line, dict[str, Score]] = {}  # the reference's results
        self.page: KlPage | None = None
        self.begun = False

    def run(self) -> measures.Summary:
        reference, other = self.reference, self.other
        with ExitStack() as engines:
            reference.start(engines)
            if self.args.bound_k is None:
                reference.load_head()
            self.top_k = min(self.args.bound_k or _DEFAULT_TOP_K, reference.vocab_size)
            first = self._scorer(reference, max(self.top_k, ALTERNATIVES), html=None)
            self.args.window = first.window or None  # both must see the same contexts
            calls = first.stream(self._lines())
            if not (reference.is_url or other.is_url):
                file = self.stack.enter_context(tempfile.TemporaryFile())
                _wait(self._store(calls, file), reference)
                engines.close()
                calls = _stored(file)
            other.start(engines)
            if reference.head is not None:
                other.load_head()
            second = self._scorer(other, ALTERNATIVES, skip_errors=True)  # `_write` judges them
            _wait(self._compare(calls, second), other, reference)
        if not self.totals.tokens:
            raise ValueError("no row could be scored")
        summary = self.totals.summary(None if other.head else self.top_k)
        if self.writer:
            self.writer.finish()
        if self.page:
            self.page.finish(" · ".join(map(str.strip, str(summary).splitlines())))
        return summary

    def _scorer(self, model: Model, top_k: int, **flags: Any) -> Scorer:
        args = argparse.Namespace(**vars(self.args) | flags)
        options = {
            "top_k": min(top_k, model.vocab_size),
            "scored_turns": args.scored_turns or "all",
            "return_input_ids": True,
            "return_hidden_states": model.head is not None,
        }
        return Scorer(model.served, args, options, model.described)

    def _lines(self) -> Iterator[Line]:
        for line in self.source.read():
            for item in line.items.values():
                item.pop("candidate_ids", None)
            yield line

    async def _store(self, calls: Calls, file: IO[bytes]) -> None:
        with tqdm(desc="reference", total=self.count, unit=" items", leave=False) as progress:
            async with aclosing(calls):
                async for lines in calls:
                    await asyncio.to_thread(self._dump, lines, file)
                    progress.update(len(lines))

    def _dump(self, lines: list[Line], file: IO[bytes]) -> None:
        for line in lines:
            line.results = {name: self.reference.compact(x) for name, x in line.results.items()}
        pickle.dump(lines, file)

    async def _compare(self, calls: Calls, scorer: Scorer) -> None:
        lines = map(self._for_other, _from_another_thread(calls, asyncio.get_running_loop()))
        with tqdm(desc="comparing", total=self.count, unit=" items", leave=False) as progress:
            async with aclosing(scorer.stream(lines)) as scored:
                async for call in scored:
                    await asyncio.to_thread(self._write, call)
                    progress.update(len(call))

    def _for_other(self, line: Line) -> Line:
        self.waiting[line], line.results = line.results, {}
        for name, result in self.waiting[line].items() if self.other.head is None else ():
            top_ids = self._top(result.top_ids)
            line.items[name]["candidate_ids"] = top_ids * (top_ids < self.other.vocab_size)
        return line

    def _top(self, array: Any) -> np.ndarray:
        return array[:, : self.top_k]

    def _write(self, lines: list[Line]) -> None:
        jobs: list[tuple[Line, str, Any, Any]] = []
        for line in lines:
            references: dict[str, Any] = self.waiting.pop(line)
            others: dict[str, Any] = line.results
            if line.error and "candidate_ids: has" in line.error:  # too many lists, or too few
                raise _other_tokens(line)
            if line.error and not self.args.skip_errors:
                raise line.failure
            self.totals.skipped += line.error is not None
            for name, other in others.items():
                if not np.array_equal(references[name].input_ids, other.input_ids):
                    raise _other_tokens(line)
                jobs.append((line, name, references[name], other))
        divergences = self._divergences([job[2:] for job in jobs]) if jobs else []
        self._begin()
        if self.page:
            for (line, name, one, other), kl in zip(jobs, divergences, strict=True):
                line.results[name] = Compared(**vars(one), other=other, kl=kl)
            self.page.write(lines)
        for (line, name, one, other), kl in zip(jobs, divergences, strict=True):
            agrees = one.top_ids[:, 0] == other.top_ids[:, 0]
            found: Any = measures.Comparison(
                one.token_ids, kl, agrees, one.logprobs, other.logprobs
            )
            line.results[name] = found
            self.totals.add([found])
        if self.writer:
            self.writer.write(lines)

    def _divergences(self, pairs: list[tuple[Score, Score]]) -> list[np.ndarray]:
        def joined(side: int, name: str) -> np.ndarray:
            return np.concatenate([getattr(pair[side], name) for pair in pairs])

        reference, other = self.reference, self.other
        if reference.head and other.head:
            rows = reference.rows(joined(0, "hidden_states"))
            other_rows = other.rows(joined(1, "hidden_states"))
            kl = measures.exact(rows, reference.head, other_rows, other.head)
        else:
            top, ids = (self._top(joined(0, name)) for name in ("top_logprobs", "top_ids"))
            kl = measures.lower_bound(top, joined(1, "candidate_logprobs"), ids < other.vocab_size)
        return np.split(kl, np.cumsum([len(one.token_ids) for one, _ in pairs])[:-1])

    def _begin(self) -> None:
        """Nothing is written before the first result has come."""
        if self.begun:
            return
        self.begun, reference, other = True, self.reference.described, self.other.described
        if self.args.html:
            title = runs.title_of(self.source)
            models = f"{other['name']}, against {reference['name']}"
            self.page = KlPage(self.args.html, self.other.served, title, models, self.stack)
        if self.writer:
            options = {"--top-k": None if self.other.head else self.top_k}
            run = {"reference": reference, "model": other, "loaded": None, "options": options}
            self.writer.begin(record.stamp() | run)


def _other_tokens(line: Line) -> ValueError:
    return ValueError(
        f"{line.name}: the two models make different tokens of it, so their tokenizers or chat "
        "templates differ"
    )


def _wait(work: Coroutine[Any, Any, None], *models: Model) -> None:
    """An Engine answers only on its own event loop."""
    loops = [model.served.target.loop for model in models if not model.is_url]
    loops[0].run_until_complete(work) if loops else asyncio.run(work)


async def _stored(file: IO[bytes]) -> Calls:
    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield await asyncio.to_thread(pickle.load, file)


def _from_another_thread(calls: Calls, loop: asyncio.AbstractEventLoop) -> Iterable[Line]:
    """A `Scorer` reads its lines in a thread."""

    async def next_call() -> list[Line]:
        return await anext(calls, [])

    while lines := asyncio.run_coroutine_threadsafe(next_call(), loop).result():
        yield from lines
