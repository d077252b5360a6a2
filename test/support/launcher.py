"""Starting SGLang, and programs that import much, for a test.

Each of SGLang's processes spends many seconds on imports. On the CPU, a server is therefore forked
from a process that holds the large libraries, and forks its own processes in turn. A `cold` one
starts just as a user's does.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver, reduction
from unittest import mock

import psutil

LIBRARIES = [
    "torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor",
    "torchvision", "triton", "transformers.modeling_utils", "transformers.processing_utils",
    "transformers.models.auto.modeling_auto", "transformers.models.auto.processing_auto",
    "flashinfer", "scipy.stats", "fastapi", "openai.types.responses", "aiohttp",
    "compressed_tensors", "xgrammar",
]  # fmt: skip


class Process:
    """`python ARGUMENTS`, in a process group of its own. `streams` are its three standard files."""

    def __init__(self, arguments, env, streams, cold):
        arguments = list(map(str, arguments))
        if cold:
            files = dict(zip(("stdin", "stdout", "stderr"), streams, strict=True))
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, env=env, start_new_session=True, **files)
            self.wait, self.status = process.wait, process.poll
        else:
            sent = [_Descriptor(stream.fileno()) for stream in streams]
            process = _forks().Process(target=_run, args=(arguments, env, sent))
            process.start()
            self.wait, self.status = process.join, lambda: process.exitcode
        self.pid = process.pid


def wait_for_killed_children():
    """`Engine.shutdown` kills the fork server too, which passes for alive until its threads end."""
    for child in psutil.Process().children():
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)


class _Descriptor(int):
    """A file descriptor that reaches the forked process open."""

    def __reduce__(self):
        return _detach, (reduction.DupFd(int(self)),)


def _detach(duplicate):
    return duplicate.detach()


def _forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        forkserver.ensure_running()
    return context


def _run(arguments, env, streams):
    os.setsid()
    gc.freeze()  # or SGLang's collections at the start walk the libraries, for seconds
    os.environ.clear()
    os.environ.update(env)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = open(0)  # noqa: SIM115
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
