"""Real Engines and servers for the benchmarks, each in a process of its own."""

import argparse
import copy
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx

import sglang_ext
from bench import models, probe
from bench.paired import Run, Usage

Job = Callable[[Any], Any]  # a picklable function of an Engine, or of a server's URL
CHECKOUT = Path(sglang_ext.__file__).resolve().parents[1]
OPTIONS = {"max_total_tokens": 24000, "random_seed": 0, "sleep_on_idle": True}
# Flushing a prefix cache instead would free the allocator's memory before every run.
ENGINE_OPTIONS = {"load_format": "dummy", "max_running_requests": 256, "disable_radix_cache": True}


def add_options(parser: argparse.ArgumentParser, shape: str | None = None) -> None:
    if shape:
        shapes = [*models.SHAPES, *models.FAMILIES]
        parser.add_argument("--shape", choices=shapes, default=models.default_shape(shape))
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="further options of SGLang"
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
    probe.install()
    if prepare:
        prepare()
    run_scheduler_process(*args, **kwargs)


def engine(
    model: str, stock: bool, prepare: Callable[[], None] | None = None, **options: Any
) -> AbstractContextManager[Any]:
    """Return an Engine with seeded weights and no prefix cache. Its scheduler calls `prepare`."""
    os.environ["SGLANG_EXT_DISABLE"] = str(int(stock))
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(partial(_schedule, prepare))
    started = Engine(model_path=model, **OPTIONS | ENGINE_OPTIONS | options)
    started.freeze_gc()  # as `launch_server` does
    return started


def server(model: str, stock: bool, **options: Any) -> AbstractContextManager[str]:
    """Return a server that runs the caller's checkout of the plugin, as the context of its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = OPTIONS | options
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not False
    ]
    env = {"SGLANG_EXT_DISABLE": str(int(stock)), "PYTHONPATH": os.pathsep.join(sys.path)}
    return launched(model, port, flags, **env)


@contextmanager
def launched(model: str, port: int, flags: list[str], **env: str) -> Iterator[str]:
    """Yield the URL of a new server, once it answers."""
    command = [sys.executable, "-P", "-m", "sglang.launch_server", "--model-path", model]
    command += ["--log-level", "error", "--port", str(port), *flags]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | env, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(1)
            else:
                raise SystemExit("The server did not start.")
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _work(pipe: Connection, start: Callable[[], Any], checkout: Path) -> None:
    assert checkout == CHECKOUT, f"{checkout} holds no sglang_ext"
    collections = probe.Collections()
    with start() as target:
        while (message := pipe.recv()) is not None:
            job, digest = message
            collections.take_ms()
            cpu, began = time.process_time(), time.perf_counter()
            result = job(target)
            ms = (time.perf_counter() - began) * 1e3
            used = {"cpu_ms": (time.process_time() - cpu) * 1e3, "gc_ms": collections.take_ms()}
            used |= {} if isinstance(target, str) else probe.call(target, probe.usage)
            result = digest and digest(result)  # frees millions of tuples, between the timings
            pipe.send((ms, result, used))


class Worker:
    """A process that starts an `engine` or a `server` in the background, and runs jobs on it."""

    def __init__(
        self, start: Callable[..., Any], *args: Any, checkout: Path = CHECKOUT, **options: Any
    ) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        arguments = theirs, partial(start, *args, **options), checkout.resolve()
        self.process = spawn.Process(target=_work, args=arguments)
        with patch.object(sys, "path", [str(checkout.resolve()), *sys.path]):  # it inherits this
            self.process.start()
        theirs.close()

    def run(self, job: Job, digest: Callable[[Any], Any] | None = None) -> tuple[float, Any]:
        """Return the milliseconds from the job's call to its reply, and `digest` of the reply."""
        self.pipe.send((job, digest))
        ms, result, self.used = self.pipe.recv()
        return ms, result

    def result(self, job: Job, digest: Callable[[Any], Any] | None = None) -> Any:
        return self.run(job, digest)[1]

    def ask(self, function: Callable[..., Any], **arguments: Any) -> Any:
        """Return `function(scheduler, **arguments)`, from within the Engine's scheduler."""
        return self.result(partial(probe.call, function=function, **arguments), copy.copy)

    def timed(self, job: Job, usage: Usage) -> Run:
        """Each run adds to `usage` what it took of this process and of its Engine's scheduler."""

        def run() -> float:
            ms, _ = self.run(job)
            for name, value in self.used.items():
                usage.setdefault(name, []).append(round(value, 1))
            return ms

        return run

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join()
