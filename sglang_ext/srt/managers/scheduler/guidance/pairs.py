"""The rules of a guided pair, free of SGLang.

A shadow is disposable: it is made from the leader's output when the leader is admitted, is
prefilled first, and ends whenever the two cannot take their next step together.
"""

from collections.abc import Callable, Container, Hashable
from typing import Generic, Protocol, TypeVar

Seq = TypeVar("Seq", bound=Hashable)


class Adder(Protocol[Seq]):
    """One pass of admission."""

    def has_room_for_both(self, leader: Seq) -> bool: ...

    def new_shadow(self, leader: Seq) -> Seq: ...

    def add(self, sequence: Seq) -> bool:
        """Schedule the sequence's first chunk, and return whether it fitted."""

    def is_prefilled(self, shadow: Seq) -> bool:
        """Whether the shadow's last chunk is scheduled."""

    def is_lost(self, shadow: Seq) -> bool:
        """Whether the shadow was retracted or aborted."""


class Pairs(Generic[Seq]):
    def __init__(self, free: Callable[[Seq], None]) -> None:
        self.free = free
        self.shadows: dict[Seq, Seq] = {}  # by leader
        self.waiting: set[Seq] = set()  # leaders that are still queued, behind their shadows

    def admit(self, leader: Seq, adder: Adder[Seq]) -> None:
        if leader in self.shadows and adder.is_lost(self.shadows[leader]):
            self.end(leader)
        if leader not in self.shadows:
            # Admitted alone, a shadow could hold the very room that its leader waits for.
            if not adder.has_room_for_both(leader):
                return
            shadow = adder.new_shadow(leader)
            if not adder.add(shadow):
                self.free(shadow)
                return
            self.shadows[leader] = shadow
            self.waiting.add(leader)
        if adder.is_prefilled(self.shadows[leader]) and adder.add(leader):
            self.waiting.remove(leader)

    def end(self, leader: Seq) -> None:
        """Free the shadow of a leader that is finished, aborted or back in the queue."""
        self.waiting.discard(leader)
        if (shadow := self.shadows.pop(leader, None)) is not None:
            self.free(shadow)

    def split(self, decoding: Container[Seq]) -> list[Seq]:
        """Return the leaders of pairs with only one half about to decode. Each must start anew."""
        return [
            leader
            for leader, shadow in self.shadows.items()
            if (leader in decoding) != (shadow in decoding)
        ]

    def together(self, order: list[Seq]) -> list[Seq]:
        """Return `order` with each shadow next to its leader, so that retraction takes both."""
        present = set(order)
        paired = {self.shadows.get(sequence) for sequence in order} & present
        return [
            half
            for sequence in order
            if sequence not in paired
            for half in (self.shadows.get(sequence), sequence)
            if half is not None and half in present
        ]


def joint_need(prompts: int, new_tokens: int, step: int) -> int:
    """Return the KV slots for both `prompts` and both outputs.

    `step` is what one step may take: a page and the drafts. Each half may hold two in advance.
    """
    return prompts + 2 * new_tokens + 4 * step


def most_new_tokens(prompts: int, pool_size: int, step: int) -> int:
    """Return the longest output with which the pair fits an empty pool, even if retracted."""
    return (pool_size - 1 - joint_need(prompts, 0, step)) // 2
