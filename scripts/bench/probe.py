"""What a benchmark reads of its processes, and its way to call a function in a scheduler."""

import gc
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import torch

from bench.paired import GPU


class Collections:
    """The time that this process spends collecting garbage."""

    def __init__(self) -> None:
        self.seconds = 0.0
        gc.callbacks.append(self._note)

    def _note(self, phase: str, _: object) -> None:
        self.seconds += time.perf_counter() * (1 if phase == "stop" else -1)

    def take_ms(self) -> float:
        ms, self.seconds = self.seconds * 1e3, 0.0
        return ms


def install() -> None:
    """Have this process's scheduler answer `call`."""
    from sglang.srt.managers.io_struct import RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler

    def answer(scheduler: Any, request: Any) -> Any:
        arguments = dict(request.parameters)
        path = Path(arguments.pop("reply_path"))
        path.write_text(json.dumps(resolve_name(request.method)(scheduler, **arguments)))
        return RpcReqOutput(success=True, message="")

    patch.object(Scheduler, "handle_rpc_request", answer).start()
    Scheduler.collections = Collections()


def call(engine: Any, function: Callable[..., Any], **arguments: Any) -> Any:
    """Return `function(scheduler, **arguments)`."""
    with tempfile.NamedTemporaryFile("r") as file:
        name = f"{function.__module__}:{function.__name__}"
        engine.collective_rpc(name, reply_path=file.name, **arguments)
        return json.load(file)


def usage(scheduler: Any) -> dict[str, float]:
    """Since the last call: its collections, and the most memory that its passes held."""
    used = {"scheduler_gc_ms": scheduler.collections.take_ms()}
    if GPU:
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        used["scratch_mib"] = peak / 2**20
        torch.cuda.reset_peak_memory_stats()
    return used
