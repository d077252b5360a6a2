"""Several calls in flight, with their results in order, for a caller that has no event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_order(
    run: Callable[[Coroutine[Any, Any, None]], None],
    work: Callable[[T], Coroutine[Any, Any, T]],
    calls: Iterator[T],
    limit: int,
    background: bool,
) -> Generator[T, None, None]:
    """Yield `work(call)` for each call. `run` runs a coroutine on the loop that does the work."""
    tasks: deque[asyncio.Task[T]] = deque()

    async def start(call: T) -> None:
        tasks.append(asyncio.create_task(work(call)))

    async def wait(*others: Future[Any]) -> None:
        """Return when the oldest task, or one of the others, is done."""
        waited = [tasks[0], *map(asyncio.wrap_future, others)]
        await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)

    try:
        while True:
            reading = _read(calls, background)
            while tasks and ((is_full := len(tasks) == limit) or not reading.done()):
                run(wait() if is_full else wait(reading))
                if tasks[0].done():
                    yield tasks.popleft().result()
            if (call := reading.result()) is None:
                break
            run(start(call))
        while tasks:
            run(wait())
            yield tasks.popleft().result()
    finally:
        run(cancel(tasks))


async def cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _read(calls: Iterator[T], background: bool) -> Future[T | None]:
    """Return the next call's future. A pipe may never end, so nothing joins its thread."""
    future: Future[T | None] = Future()

    def read() -> None:
        try:
            future.set_result(next(calls, None))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=read, daemon=True).start() if background else read()
    return future
