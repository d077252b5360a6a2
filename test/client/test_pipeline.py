"""Several calls in flight, for a caller that has no event loop."""

import asyncio
import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_ext.client.pipeline import in_order


@given(steps=st.lists(st.integers(0, 9), max_size=9), limit=st.integers(1, 4), thread=st.booleans())
def test_results_keep_their_order_within_the_limit(steps, limit, thread):
    running = set()

    async def work(call):
        running.add(call)
        assert len(running) <= limit
        for _ in range(call[1]):
            await asyncio.sleep(0)
        running.remove(call)
        return call

    with asyncio.Runner() as runner:
        found = list(in_order(runner.run, work, enumerate(steps), limit, thread))
    assert found == list(enumerate(steps))


def test_a_result_comes_while_the_input_is_silent():
    seen = threading.Event()

    def calls():
        yield "first"
        assert seen.wait(60)
        yield "second"

    with asyncio.Runner() as runner:
        found = in_order(runner.run, lambda call: asyncio.sleep(0, call), calls(), 8, True)
        assert next(found) == "first"
        seen.set()
        assert list(found) == ["second"]


def test_a_failure_follows_the_results_before_it_and_ends_the_other_calls():
    async def work(call):
        await asyncio.sleep({1: 0.01, 2: 0}.get(call, 600))
        return 2 // (2 - call)

    with asyncio.Runner() as runner:
        found = in_order(runner.run, work, itertools.count(1), 4, False)
        assert next(found) == 2
        with pytest.raises(ZeroDivisionError):
            next(found)
        assert not asyncio.all_tasks(runner.get_loop())
