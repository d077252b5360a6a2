"""Hidden states come straight from the scheduler, over a socket of their own.

A batch can have 64 MiB of them. SGLang's way, through the detokenizer, would copy that eight
times, and hold up every other reply. It serves only schedulers on other machines.
"""

import asyncio
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
import zmq

from sglang_ext.api import wire
from sglang_ext.srt.managers.io_struct import Mailbox

# So many values are widened by one thread, in a few milliseconds.
_SLICE_VALUES = 1 << 20


class Inbox:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="sglang-ext-")
        self.address = os.path.join(self.folder.name, "states")
        self.awaited: dict[str, Future[Any]] = {}
        socket = zmq.Context().socket(zmq.PULL)
        socket.bind(f"ipc://{self.address}")
        threading.Thread(target=self._receive, args=[socket], daemon=True).start()

    @contextmanager
    def mailbox(self) -> Iterator[Mailbox]:
        """For one request. What comes after it is closed is dropped."""
        self.awaited[ticket := uuid.uuid4().hex] = Future()
        try:
            yield Mailbox(self.address, ticket)
        finally:
            del self.awaited[ticket]

    async def collect(self, mailbox: Mailbox, arrays: dict[str, Any], widen: bool) -> None:
        """Complete a result's `arrays`. With `widen`, its states become float32."""
        if not len(states := arrays["hidden_states"]):
            data = await asyncio.wrap_future(self.awaited[mailbox.ticket])
            states = np.frombuffer(data, states.dtype).reshape(-1, states.shape[1])
        if widen:
            narrow, states = states, np.empty(states.shape, np.float32)
            parts = (np.array_split(x, x.size // _SLICE_VALUES + 1) for x in (narrow, states))
            pairs = zip(*parts, strict=True)
            await asyncio.gather(*(asyncio.to_thread(wire.widen, *pair) for pair in pairs))
        arrays["hidden_states"] = states

    def _receive(self, socket: zmq.Socket[bytes]) -> None:
        while True:
            self._deliver(*socket.recv_multipart(copy=False))

    def _deliver(self, ticket: zmq.Frame, data: zmq.Frame) -> None:
        future = self.awaited.get(ticket.bytes.decode())
        if future is not None and future.set_running_or_notify_cancel():
            future.set_result(data.buffer)
