"""Starting SGLang for a test.

Each of SGLang's processes spends many seconds on imports. On the CPU, a server is therefore forked
from a process that holds the large libraries, and forks its own processes in turn. A `cold` server
starts just as a user's does.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver
from unittest import mock

import psutil

LIBRARIES = [
    "torch", "torch._dynamo", "torch._inductor.config", "torch.distributed.tensor", "torchvision",
    "triton", "transformers.modeling_utils", "transformers.processing_utils", "flashinfer",
    "transformers.models.auto.modeling_auto", "transformers.models.auto.processing_auto",
    "scipy.stats", "fastapi", "openai.types.responses", "aiohttp", "compressed_tensors", "xgrammar",
]  # fmt: skip


class Process:
    """`python -m module arguments`, in a process group of its own."""

    def __init__(self, module, arguments, env, log, cold):
        if cold:
            with open(log, "w") as output:
                self._popen = subprocess.Popen(
                    [sys.executable, "-m", module, *arguments], env=env, stdout=output,
                    stderr=output, start_new_session=True,
                )  # fmt: skip
            self.pid, self.wait = self._popen.pid, self._popen.wait
            self.is_alive = lambda: self._popen.poll() is None
        else:
            process = _forks().Process(target=_run, args=(module, arguments, env, log))
            process.start()
            self.pid, self.wait, self.is_alive = process.pid, process.join, process.is_alive


def wait_for_killed_children():
    """`Engine.shutdown` kills the fork server too, which passes for alive until its threads end."""
    for child in psutil.Process().children():
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)


def _forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        forkserver.ensure_running()
    return context


def _run(module, arguments, env, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
