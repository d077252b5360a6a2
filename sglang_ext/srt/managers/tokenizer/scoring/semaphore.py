"""A bound on what all scoring calls hold together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager


class WeightedSemaphore:
    """A semaphore of which each holder takes an amount. Waiters keep their order."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def take(self, amount: int) -> AsyncIterator[None]:
        amount = min(amount, self.size)
        async with self._turn:
            while self._free < amount:
                self._returned.clear()
                await self._returned.wait()
            self._free -= amount
        try:
            yield
        finally:
            self._free += amount
            self._returned.set()


class Lanes:
    """A weighted semaphore, with a quarter as much again that only small amounts may take."""

    def __init__(self, size: int) -> None:
        self.large, self.small = WeightedSemaphore(size), WeightedSemaphore(size // 4)

    def take(self, amount: int) -> AbstractAsyncContextManager[None]:
        return (self.small if amount <= self.small.size // 16 else self.large).take(amount)
