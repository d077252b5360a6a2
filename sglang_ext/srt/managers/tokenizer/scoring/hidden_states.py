"""Hidden states come straight from the scheduler, over a socket of their own.

A batch can have 64 MiB of them. SGLang's way, through the detokenizer, would copy that eight
times, and hold up every other reply. It serves only schedulers on other machines.
"""

import asyncio
import os
import tempfile
import threading
import uuid
import weakref
from concurrent.futures import Future
from typing import Any

import numpy as np
import zmq

from sglang_ext.api import wire
from sglang_ext.srt.managers.io_struct import Mailbox, PromptResult
from sglang_ext.srt.managers.tokenizer.req_state import ScoredPrompt

# So many values are widened by one thread, in a few milliseconds.
_SLICE_VALUES = 1 << 20


class Inbox:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="sglang-ext-")
        self.address = os.path.join(self.folder.name, "states")
        # States that come after their call has ended find no future, and are dropped.
        self.awaited = weakref.WeakValueDictionary[str, Future[Any]]()
        socket = zmq.Context().socket(zmq.PULL)
        socket.bind(f"ipc://{self.address}")
        threading.Thread(target=self._receive, args=[socket], daemon=True).start()

    def expect(self, prompt: ScoredPrompt) -> Future[Any]:
        """Have a prompt's states sent here."""
        self.awaited[ticket := uuid.uuid4().hex] = future = Future[Any]()
        prompt.ask(hidden_states=Mailbox(self.address, ticket))
        return future

    @staticmethod
    async def collect(future: Future[Any], result: PromptResult, widen: bool) -> None:
        """Put the states into their result. With `widen`, they become float32."""
        if not len(states := result.arrays["hidden_states"]):
            data = await asyncio.wrap_future(future)
            states = np.frombuffer(data, states.dtype).reshape(-1, states.shape[1])
        if widen:
            narrow, states = states, np.empty(states.shape, np.float32)
            parts = (np.array_split(x, x.size // _SLICE_VALUES + 1) for x in (narrow, states))
            pairs = zip(*parts, strict=True)
            await asyncio.gather(*(asyncio.to_thread(wire.widen, *pair) for pair in pairs))
        result.arrays["hidden_states"] = states

    def _receive(self, socket: zmq.Socket[bytes]) -> None:
        while True:
            self._deliver(*socket.recv_multipart(copy=False))

    def _deliver(self, ticket: zmq.Frame, data: zmq.Frame) -> None:
        future = self.awaited.get(ticket.bytes.decode())
        if future is not None and future.set_running_or_notify_cancel():
            future.set_result(data.buffer)
