"""Hidden states on their way out. See `tokenizer/scoring/hidden_states.py`."""

import functools
import os

import numpy as np
import zmq

from sglang_ext.srt.compat.api import Req, get_parallel
from sglang_ext.srt.managers.io_struct import ExtResult


def send_ahead(req: Req, result: ExtResult | None, replies: bool) -> None:
    """Leave an empty array in the result, if the real one can go straight to its receiver."""
    if not (result and result.prompt and "hidden_states" in (arrays := result.prompt.arrays)):
        return
    address, ticket = req.ext_state.logprobs.asked.hidden_states
    if get_parallel().nnodes == 1 and os.path.exists(address):
        states = arrays["hidden_states"]
        arrays["hidden_states"] = states[:0].copy()
        if replies:
            data = states.view(np.uint8).data
            _socket(address).send_multipart([ticket.encode(), data], copy=False)


@functools.cache
def _socket(address: str) -> zmq.Socket[bytes]:
    """It never blocks. The receiver's bound on results bounds what is queued."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = socket.linger = 0
    socket.connect(f"ipc://{address}")
    return socket
