"""Real Engines for the benchmarks, with and without the plugin, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from bench import models
from bench.paired import Run

Job = Callable[[Any], Any]  # a picklable function of an SGLang Engine


def add_options(parser: argparse.ArgumentParser, shape: str) -> None:
    parser.add_argument("--shape", choices=models.SHAPES, default=models.default_shape(shape))
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="further Engine options"
    )


def generate(engine: Any, **fields: Any) -> list[dict[str, Any]]:
    """`Engine.generate`, with the flat output forms that it has no arguments for."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    replies = engine.tokenizer_manager.generate_request(GenerateReqInput(**fields), None)
    reply = engine.loop.run_until_complete(anext(replies))
    # Left open, the generator would hold the reply, and free it in the next job's time.
    engine.loop.run_until_complete(replies.aclose())
    return reply


def _schedule(prepare: Callable[[], None] | None, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = models.seed_weights
    if prepare:
        prepare()
    run_scheduler_process(*args, **kwargs)


def _serve(
    pipe: Connection, stock: bool, prepare: Callable[[], None] | None, options: dict[str, Any]
) -> None:
    os.environ["SGLANG_EXT_DISABLE"] = str(int(stock))
    from sglang.srt.entrypoints import engine as entry

    entry.Engine.run_scheduler_process_func = staticmethod(partial(_schedule, prepare))
    with entry.Engine(**options) as engine:
        engine.freeze_gc()  # as `launch_server` does
        while (message := pipe.recv()) is not None:
            job, digest = message
            start = time.perf_counter()
            result = job(engine)
            ms = (time.perf_counter() - start) * 1e3
            result = digest and digest(result)  # frees millions of tuples, between the timings
            pipe.send((ms, result))


def _release(_: Any) -> str:
    from importlib.metadata import version

    return version("sglang")


class Engine:
    """It starts in the background, and its scheduler first calls `prepare`.

    The prefix cache is off. Flushing it would free the allocator's memory before every run.
    """

    def __init__(
        self, model: str, stock: bool, prepare: Callable[[], None] | None = None, **options: Any
    ) -> None:
        settings = {
            "model_path": model, "load_format": "dummy", "max_total_tokens": 24000,
            "max_running_requests": 256, "random_seed": 0, "sleep_on_idle": True,
            "disable_radix_cache": True,
        }  # fmt: skip
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(
            target=_serve, args=(theirs, stock, prepare, settings | options)
        )
        self.process.start()
        theirs.close()

    def run(self, job: Job, digest: Callable[[Any], Any] | None = None) -> tuple[float, Any]:
        """The milliseconds from the job's call to its reply, and `digest` of what it returns."""
        self.pipe.send((job, digest))
        return self.pipe.recv()

    def result(self, job: Job, digest: Callable[[Any], Any]) -> Any:
        return self.run(job, digest)[1]

    def timed(self, job: Job) -> Run:
        return lambda: self.run(job)[0]

    def release(self) -> str:
        return self.result(_release, str)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join()
