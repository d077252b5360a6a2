"""Lines in, and the same lines out with their results: in order, with several calls in flight."""

import argparse
import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from sglang_ext import client
from sglang_ext.api import calls
from sglang_ext.api.scoring import is_messages
from sglang_ext.cli import images, record, stride
from sglang_ext.cli.conversations import text_of
from sglang_ext.cli.lines import Line
from sglang_ext.evaluation.served import Served


class Job(NamedTuple):
    line: Line
    name: str  # of the result
    item: dict[str, Any]


class Failed(Exception):
    def __init__(self, job: Job, cause: str) -> None:
        several = len(job.line.items) > 1
        self.line, self.cause = job.line, f"{job.name}: {cause}" if several else cause


class Scorer:
    def __init__(
        self, served: Served, args: argparse.Namespace, options: dict[str, Any], model: Any
    ) -> None:
        self.send = client.sender(served.target, served.api_key, args.retries)
        self.args, self.options = args, options
        self.model = model  # as the first reply, or an earlier run, describes it
        self.window = args.stride and served.window(args.window, "--window")
        if args.stride and args.stride > self.window:
            raise ValueError(f"--stride must not exceed the window, {self.window}")

    async def stream(self, lines: Iterable[Line]) -> AsyncGenerator[list[Line], None]:
        """After a line that stops the run, come the lines before it, and then its error."""
        places = asyncio.Semaphore(self.args.concurrency)
        tasks: asyncio.Queue[asyncio.Task[list[Line]]] = asyncio.Queue()
        loaded = map(_with_images_loaded, self._up_to_a_stop(lines))
        width = calls.width(self.options)
        source = calls.split(loaded, partial(_size, width=width), width)

        async def feed() -> None:
            async for call in _in_background(source):
                await places.acquire()
                tasks.put_nowait(asyncio.create_task(self._isolated(call)))

        async def next_after(feeder: asyncio.Task[None]) -> list[Line]:
            await feeder
            return []

        feeder = asyncio.create_task(feed())
        feeder.add_done_callback(
            lambda _: tasks.put_nowait(asyncio.create_task(next_after(feeder)))
        )
        try:
            while call := await (await tasks.get()):
                stop = next((n for n, line in enumerate(call) if self._stops(line)), len(call))
                if stop:
                    yield call[:stop]
                if stop < len(call):
                    raise call[stop].failure
                places.release()
        finally:
            feeder.cancel()
            await asyncio.gather(feeder, return_exceptions=True)
            left = [tasks.get_nowait() for _ in range(tasks.qsize())]
            for task in left:
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)

    async def identify(self) -> None:
        """Learn the model, or compare it, without scoring."""
        probe = {"context": [0], "continuation": [0]}
        await self._ask([Job(Line("", {}, {}), "", probe)], tokenize_only=True)

    async def add_sequences(self, lines: list[Line]) -> None:
        """For the page, which shows an image by a word."""

        def shown(turns: Any) -> Any:
            return turns and [
                turn | {"content": text_of(turn)} if isinstance(turn.get("content"), list) else turn
                for turn in turns
            ]

        jobs = [
            Job(line, name, item | {k: shown(item.get(k)) for k in ("context", "continuation")})
            for line in lines
            for name, item in line.items.items()
            if line.results and is_messages(item["continuation"])
        ]
        with contextlib.suppress(Failed):  # a template may take no text in place of parts
            for job, sequence in zip(jobs, await self._ask(jobs, tokenize_only=True), strict=True):
                job.line.sequences[job.name] = sequence

    def _stops(self, line: Line) -> bool:
        return line.ends_run or (line.error is not None and not self.args.skip_errors)

    def _up_to_a_stop(self, lines: Iterable[Line]) -> Iterator[Line]:
        for line in lines:
            yield line
            if self._stops(line):
                return

    async def _isolated(self, call: list[Line]) -> list[Line]:
        """A server refuses a whole call for one bad item, so the lines around it go again."""
        groups = [[line for line in call if line.error is None]]
        while groups:
            group = groups.pop()
            try:
                await self._score([Job(x, *entry) for x in group for entry in x.items.items()])
            except Failed as failed:
                failed.line.error, place = failed.cause, group.index(failed.line)
                if "context window" in failed.cause and not self.args.stride:
                    failed.line.error += "; --stride scores long items"
                groups += [group[place + 1 :]] * self.args.skip_errors + [group[:place]]
        if self.args.html:
            await self.add_sequences(call)
        return call

    async def _score(self, jobs: list[Job]) -> None:
        cuttable = [job for job in jobs if self.window and not images.listed(job.item)]
        found = zip(cuttable, await self._ask(cuttable, tokenize_only=True), strict=True)
        sequences = {id(job): sequence for job, sequence in found}
        if not sequences:
            for job, result in zip(jobs, await self._ask(jobs), strict=True):
                job.line.results[job.name] = client.as_score(result)
            return
        groups = [self._windows(job, sequences.get(id(job))) for job in jobs]
        results = iter(await self._ask([window for group in groups for window in group]))
        for job, group in zip(jobs, groups, strict=True):
            parts = [client.as_score(next(results)) for _ in group]
            is_whole = group[0].item is job.item
            job.line.results[job.name] = (
                parts[0] if is_whole else stride.join(parts, sequences[id(job)])
            )

    def _windows(self, job: Job, sequence: Any) -> list[Job]:
        if sequence is None:
            return [job]
        try:
            items = stride.cut(job.item, sequence, self.window, self.args.stride)
        except ValueError as error:
            raise Failed(job, str(error)) from None
        return [job._replace(item=item) for item in items]

    async def _ask(self, jobs: list[Job], **more: Any) -> list[dict[str, Any]]:
        if not jobs:
            return []
        try:
            replies = await client.ask(self.send, [job.item for job in jobs], self.options | more)
        except ValueError as error:
            if blamed := client.blamed(error):
                raise Failed(jobs[blamed[0]], blamed[1]) from None
            raise
        for reply in replies:
            self.model = self.model or reply.get("model")
            if not self.args.any_model:
                record.check_model(self.model or {}, reply.get("model", {}))
        return [result for reply in replies for result in reply["results"]]


def _size(line: Line, width: int) -> int:
    """The columns that are only carried along count too, up to about 2 MB in a call."""
    tokens = sum(map(calls.size, line.items.values()))
    try:
        return max(tokens, calls.size(line.fields) // max(2, width // 4))
    except RecursionError:
        return tokens


def _with_images_loaded(line: Line) -> Line:
    if line.error is None and any(map(images.listed, line.items.values())):
        load = partial(images.inline, folder=line.folder)
        try:
            line.items = {name: images.replace(item, load) for name, item in line.items.items()}
        except (OSError, ValueError) as error:
            line.error = f"an image cannot be read: {error}"
    return line


async def _in_background(source: Iterator[list[Line]]) -> AsyncIterator[list[Line]]:
    """A pipe may never end, so its reader is a thread that nothing waits for."""
    wanted: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()

    def read() -> None:
        while (future := wanted.get()) and future.set_running_or_notify_cancel():
            try:
                future.set_result(next(source, None))
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=read, daemon=True).start()
    try:
        while True:
            wanted.put(future := Future[Any]())
            if (call := await asyncio.wrap_future(future)) is None:
                return
            yield call
    finally:
        wanted.put(None)
