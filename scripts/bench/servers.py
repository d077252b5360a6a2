"""A real SGLang server, for the scripts that speak HTTP."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx


@contextmanager
def launched(model: str, port: int, flags: str, **env: str) -> Iterator[str]:
    """Its URL, once it answers."""
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
    command += shlex.split(f"--log-level error --port {port} {flags}")
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | env, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(1)
            else:
                raise SystemExit("The server did not start.")
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
