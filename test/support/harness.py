"""Real SGLang servers, and requests to them."""

import contextlib
import functools
import itertools
import json
import os
import pkgutil
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import httpx
import torch

from sglang_ext.srt import compat
from support import groups
from support.launcher import Process

ROOT = Path(__file__).parents[2]
GPU = torch.cuda.is_available()
# A GPU serves bfloat16, and the CPU float32.
TOLERANCE = 0.3 if GPU else 1e-3
BEFORE_1_0 = compat.installed().startswith("0.")
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = {"SGLANG_EXT_DISABLE": "1"}
RETRACT = {"SGLANG_TEST_RETRACT": "1"}
COMMAND = Path(sys.executable).with_name("sglang-ext")
_USUAL_MODELS = "gpt2", "llama", "llama_eagle", "llama_eagle3", "sdar", "llada2", "dflash", "dspark"


def only_models(*names):
    """The variable under which SGLang imports no other models, and so starts sooner."""
    models = Path(find_spec("sglang").origin).parent / "srt" / "models"
    unused = {module.name for module in pkgutil.iter_modules([str(models)])} - {*names}
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused)}


def child_env(**extra):
    """The environment of an SGLang process."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # Where SGLang has it, this checks at each step that every request is in its proper list.
    env["SGLANG_ENABLE_RUNNING_REQS_CHECK"] = "1"
    return env | only_models(*_USUAL_MODELS) | extra


def first_on_path(folder):
    """A PYTHONPATH that keeps the SGLang release of this run."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def count_start(cold):
    """Count a start of SGLang. On a GPU all are cold, and more tests run, so none is counted."""
    if not GPU:
        groups.count_start(cold)


@contextlib.contextmanager
def _process(arguments, env, streams, cold):
    process = Process(arguments, child_env(**env or {}), streams, cold)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_python(*arguments, stdin="", env=None, cold=GPU, starts=0):
    """The `CompletedProcess` of `python ARGUMENTS`, which starts SGLang `starts` times."""
    for _ in range(starts):
        count_start(cold)
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(tempfile.TemporaryFile("w+"))
        given.write(stdin), given.seek(0)
        pool, pipes = stack.enter_context(ThreadPoolExecutor()), (os.pipe(), os.pipe())
        texts = [pool.submit(_read_all, reader) for reader, _ in pipes]
        with open(pipes[0][1], "w") as out, open(pipes[1][1], "w") as err:
            process = stack.enter_context(_process(arguments, env, (given, out, err), cold))
        stdout, stderr = (text.result(timeout=900) for text in texts)
        process.wait()
    return subprocess.CompletedProcess(arguments, process.status(), stdout, stderr)


def _read_all(descriptor):
    with open(descriptor, errors="replace") as pipe:
        return pipe.read()


def output_of(*arguments, **options):
    """The standard output of `run_python`, which must succeed."""
    run = run_python(*arguments, **options)
    assert run.returncode == 0, run.stderr[-6000:]
    return run.stdout


def run_program(path, arguments, cold=True, **options):
    """The standard output of a script or an example."""
    return output_of(ROOT / path, *shlex.split(arguments), cold=cold or GPU, **options)


class Server:
    def __init__(self, url, api_key=None, log=None):
        self.log = log
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # httpx may close an idle connection that it has just handed to another thread.
        headers["Connection"] = "close"
        self.url, self.http = url, httpx.Client(base_url=url, headers=headers, timeout=300)

    @property
    def model_name(self):
        return self.http.get("/v1/models").json()["data"][0]["id"]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return (
            response.json()
            if response.headers.get("content-type") == "application/json"
            else response.text
        )

    def refusal(self, path, **body):
        """The message of a 400."""
        response = self.http.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json().get("error", response.json())["message"]

    def score(self, context, continuation, **options):
        item = {"context": context, "continuation": continuation}
        return self.post("/v1/logprobs", items=[item], **options)["results"][0]

    def generate(self, input_ids, **request):
        return self.post("/generate", **generation(input_ids, **request))

    def together(self, requests, then=None):
        """`then` is called once all are on their way."""
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = pool.map(lambda request: self.generate(**request), requests)
            if then:
                then()
            return list(replies)

    def resume(self, after):
        time.sleep(after)
        self.post("/continue_generation")

    def flush(self):
        """It succeeds only once the scheduler is idle, where SGLang stops on a leaked KV slot."""
        self.post("/flush_cache?timeout=30")

    def update(self, model, **fields):
        """Load weights. SGLang may reply to a request before it is idle, and then cannot flush."""
        if fields.get("flush_cache", True):
            self.flush()
        assert self.post("/update_weights_from_disk", model_path=str(model), **fields)["success"]

    def await_prefills(self, since, count):
        """Wait until the log, from this place on, shows so many batches."""
        deadline = time.monotonic() + 300
        while self.log()[since:].count("Prefill batch") < count:
            assert time.monotonic() < deadline
            time.sleep(0.005)

    @contextlib.contextmanager
    def abandoned(self, items):
        """A scoring call that is under way in the block, and whose client then hangs up."""
        before, body = len(self.log()), json.dumps({"items": items})
        with contextlib.closing(HTTPConnection(self.url.removeprefix("http://"))) as client:
            client.request("POST", "/v1/logprobs", body, {"Content-Type": "application/json"})
            self.await_prefills(before, 2)
            yield

    def prefilled(self, work):
        """How many tokens the model computes while `work` runs, by the scheduler's own log."""
        self.flush()
        before = len(self.log())
        work()
        self.flush()
        return sum(map(int, re.findall(r"#new-token: (\d+)", self.log()[before:])))

    def stream(self, input_ids, **request):
        events = self.generate(input_ids, stream=True, **request).split("data: ")[1:-1]
        return [json.loads(event) for event in events]


def generation(input_ids, new=0, sampling=None, custom=None, **fields):
    """A `/generate` body: greedy and with logprobs, unless it says otherwise."""
    params = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True, "custom_params": custom}
    return {
        "input_ids": input_ids,
        "sampling_params": params | (sampling or {}),
        "return_logprob": True,
    } | fields


def eight_at_a_time(check, values):
    """Call `check` with each value. A server is faster on requests that come together."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, values))


# Each worker has its own ports, below those that the system gives to any socket at any moment.
# They lie apart, since SGLang also takes some ports from 233 above the one that it is given.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", str(os.getpid())).removeprefix("gw"))
_FIRST_PORT = 10000 + _WORKER % 16 * 1200
_OWN_PORTS = range(_FIRST_PORT, _FIRST_PORT + 900, 25)
_ports = itertools.cycle(_OWN_PORTS)


def free_port():
    for port in itertools.islice(_ports, len(_OWN_PORTS)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("all of this worker's ports are taken")


@contextlib.contextmanager
def running(module, arguments, is_ready, env=None, cold=GPU):
    """A process that must live to the end. `is_ready` is asked with its output so far."""
    with (
        open(os.devnull) as nothing,
        tempfile.NamedTemporaryFile("a", suffix=".log") as file,
        _process(["-m", module, *arguments], env, (nothing, file, file), cold) as process,
    ):
        log = functools.partial(Path(file.name).read_text, errors="replace")
        try:
            deadline = time.monotonic() + 600
            while not is_ready(log()):
                assert process.status() is None and time.monotonic() < deadline, log()[-6000:]
                time.sleep(0.1)
            yield log
            assert process.status() is None, log()[-6000:]
        except BaseException:
            print(log()[-6000:])
            raise


def server_flags():
    """Defaults, for a host that needs another attention backend, say."""
    return shlex.split(os.environ.get("TEST_SERVER_FLAGS", ""))


@contextlib.contextmanager
def serve(model, flags="", env=None, api_key=None, cold=GPU, module="sglang.launch_server"):
    count_start(cold)
    port = free_port()
    flags = f"{flags} --port {port}"
    flags += f" --api-key {api_key}" if api_key else ""
    arguments = ["--model-path", str(model), *server_flags(), *shlex.split(flags)]
    if "PROBE" in (env := env or {}):
        module = "support.probed_server"
    if module.startswith("support."):
        env = env | {"PYTHONPATH": first_on_path(ROOT / "test")}
    with running(module, arguments, lambda log: "ready to roll" in log, env, cold) as log:
        # SGLang 1.0 lets only an admin pause it or change its weights.
        key = dict(itertools.pairwise(arguments)).get("--admin-api-key", api_key)
        yield Server(f"http://127.0.0.1:{port}", key, log)
