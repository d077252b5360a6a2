"""What the diffusion benchmark adds to a scheduler: a count of its passes, and some switches."""

import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from bench import models
from bench.paired import GPU

_spans: list[Callable[[], float]] = []  # each pass's milliseconds, once the device is done
_rows: list[int] = []
_switched = ExitStack()


def install() -> None:
    """Device time is between two events around each graph's replay. A CPU times its forward."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward, replay = ModelRunner.forward, torch.cuda.CUDAGraph.replay

    def counted(runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        start, output = time.perf_counter(), forward(runner, batch, *args, **kwargs)
        _rows.append(
            runner.decode_cuda_graph_runner.bs if output.can_run_graph else batch.batch_size
        )
        if not GPU:
            _spans.append(partial(float, (time.perf_counter() - start) * 1e3))
        return output

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        replay(graph)
        end.record()
        _spans.append(partial(start.elapsed_time, end))

    patch.object(ModelRunner, "forward", counted).start()
    patch.object(torch.cuda.CUDAGraph, "replay", timed).start()


def passes(scheduler: Any) -> dict[str, float]:
    """Since the last call: their number, their rows with padding, and their time."""
    scheduler.device_module.synchronize()
    seen = {"passes": len(_rows), "rows": sum(_rows), "device": sum(span() for span in _spans)}
    _rows.clear()
    _spans.clear()
    return seen


@torch.no_grad()
def set_weights(scheduler: Any, spread: bool) -> None:
    """With sharp attention and wide logits, each position of a block has its own confidence."""
    model = scheduler.tp_worker.model_runner.model
    models.seed_weights(model)
    for name, weight in model.named_parameters():
        for part, factor in ("q_norm", 3), ("lm_head", 12):
            weight *= factor if spread and part in name else 1


def switch(scheduler: Any, without: str | None) -> None:
    """Put a kernel's PyTorch twin in its place, or turn a part of the loop off."""
    from sglang_ext.srt.layers.remasking import canvas, launchers, progress, reference
    from sglang_ext.srt.managers.scheduler.runtime import Runtime

    _switched.close()
    denoiser = Runtime.current.remasking
    assert denoiser is not None
    forecast, rows = denoiser.forecast, denoiser.forecast.rows

    def one_row_each() -> int:
        known, count, sizes = denoiser.known, rows(), forecast.graphs or range(1, forecast.most + 1)
        if not known[known[:, progress.END] > 0, progress.TAKEN].all():
            return count  # for a prompt
        return min(count, sizes[bisect_left(sizes, len(denoiser.reqs))])

    switches: dict[str, Any] = {
        "the draw kernel": patch.object(launchers, "draw", reference.draw),
        "the fix kernel": patch.object(launchers, "fix", reference.fix),
        "the progress kernels": patch.object(canvas, "has_kernels", lambda _: False),
        "spare rows": patch.object(forecast, "rows", one_row_each),
        "running ahead": patch.object(denoiser, "lead", 0),
    }
    if without:
        _switched.enter_context(switches[without])
