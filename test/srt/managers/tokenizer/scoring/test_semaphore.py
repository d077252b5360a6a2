"""The bound on what scoring calls hold together."""

import asyncio
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ext.srt.managers.tokenizer.scoring.semaphore import WeightedSemaphore

holders = st.tuples(st.integers(0, 14), st.integers(0, 5), st.none() | st.integers(0, 9))


@settings(max_examples=200)
@given(st.lists(holders, max_size=12))
def test_holders_keep_their_order_and_the_bound_even_if_some_are_cancelled(plans):
    semaphore, held, order = WeightedSemaphore(10), {}, []

    async def pause(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    async def hold(index, amount, turns):
        async with semaphore.take(amount):
            held[index] = min(amount, 10)
            order.append(index)
            try:
                assert sum(held.values()) <= 10
                await pause(turns)
            finally:
                del held[index]

    async def run(index, amount, turns, cancelled_after):
        task = asyncio.create_task(hold(index, amount, turns))
        if cancelled_after is not None:
            await pause(cancelled_after)
            task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def main():
        await asyncio.gather(*(run(index, *plan) for index, plan in enumerate(plans)))
        await hold(len(plans), 10, 0)

    asyncio.run(asyncio.wait_for(main(), 30))
    assert order == sorted(order)
    assert {index for index, plan in enumerate(plans) if plan[2] is None} <= set(order)
