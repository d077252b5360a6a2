"""Real SGLang servers, tiny seeded checkpoints, and transformers as the reference."""

import contextlib
import functools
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
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import torch
import transformers
from checkpoints import TINY_VOCAB
from launcher import Process

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
# A GPU serves bfloat16, and the CPU float32.
TOLERANCE = 0.3 if GPU else 1e-3
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = {"SGLANG_EXT_DISABLE": "1"}
RETRACT = {"SGLANG_TEST_RETRACT": "1"}


def child_env(**extra):
    """For an SGLang process. It starts sooner without the models that no test uses."""
    models = Path(find_spec("sglang").origin).parent / "srt" / "models"
    unused = {m.name for m in pkgutil.iter_modules([str(models)])} - {
        "gpt2",
        "llama",
        "llama_eagle3",
        "sdar",
    }
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return env | {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused)} | extra


def run_program(path, arguments):
    """What a script or an example prints."""
    command = [sys.executable, ROOT / path, *shlex.split(arguments)]
    return subprocess.check_output(command, env=child_env(), text=True, timeout=900)


class Server:
    def __init__(self, url, api_key=None, log=None):
        self.log = log
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.url, self.http = url, httpx.Client(base_url=url, headers=headers, timeout=300)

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

    def together(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.generate(**request), requests))

    def flush(self):
        """It succeeds only once the scheduler is idle, where SGLang stops on a leaked KV slot."""
        self.post("/flush_cache?timeout=30")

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(module, arguments, is_ready, env=None, cold=GPU):
    """A process that must live to the end. `is_ready` is asked with its output so far."""
    with tempfile.NamedTemporaryFile("r", suffix=".log") as file:
        log = functools.partial(Path(file.name).read_text, errors="replace")
        process = Process(module, arguments, child_env(**env or {}), file.name, cold)
        try:
            deadline = time.monotonic() + 600
            while not is_ready(log()):
                assert process.is_alive() and time.monotonic() < deadline, log()[-6000:]
                time.sleep(0.2)
            yield log
            assert process.is_alive(), log()[-6000:]
        except BaseException:
            print(log()[-6000:])
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def serve(model, flags="", env=None, api_key=None, cold=GPU):
    """`TEST_SERVER_FLAGS` adds flags, for a host that needs another attention backend, say."""
    port = free_port()
    flags += f" --port {port} {os.environ.get('TEST_SERVER_FLAGS', '')}"
    flags += f" --api-key {api_key}" if api_key else ""
    arguments = ["--model-path", str(model), *shlex.split(flags)]
    with running(
        "sglang.launch_server", arguments, lambda log: "ready to roll" in log, env, cold
    ) as log:
        yield Server(f"http://127.0.0.1:{port}", api_key, log)


@functools.lru_cache(maxsize=2)
def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def logits(model, ids):
    """Row i gives the token after `ids[i]`."""
    model = load(model) if isinstance(model, str) else model
    return model(torch.tensor([list(ids)])).logits[0].double()


def reference(model, context, continuation, temperature=1.0):
    """Logprobs [n, V] at the continuation's positions."""
    rows = logits(model, [*context, *continuation[:-1]])[len(context) - 1 :]
    return (rows / temperature).log_softmax(1).numpy()


def pick(rows, ids):
    ids = np.asarray(ids)
    return np.take_along_axis(rows, ids.reshape(len(rows), -1), 1).reshape(ids.shape)


def close(actual, expected, tolerance=TOLERANCE):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def check_arrays(arrays, rows, ids, top_k=0, candidates=None, tolerance=TOLERANCE):
    """Every array that is present, against reference `rows`."""
    assert list(arrays["token_ids"]) == list(ids)
    near = functools.partial(close, tolerance=tolerance)
    own = pick(rows, ids)
    near(arrays["logprobs"], own)
    if top_k:
        best = -np.sort(-rows)[:, :top_k]
        near(arrays["top_logprobs"], best)
        near(pick(rows, arrays["top_ids"]), best)
        assert all(len(set(row)) == top_k for row in arrays["top_ids"])
    if candidates is not None:
        each = np.broadcast_to(candidates, (len(rows), np.shape(candidates)[-1]))
        near(arrays["candidate_logprobs"], pick(rows, each))
    if arrays.get("entropy") is not None:
        near(arrays["entropy"], torch.special.entr(torch.tensor(rows).exp()).sum(1))
    if arrays.get("ranks") is not None:
        least, most = ((rows > own[:, None] + margin).sum(1) for margin in (tolerance, -tolerance))
        assert (least + 1 <= arrays["ranks"]).all() and (arrays["ranks"] <= most).all()


def arrays_of(reply, side):
    """The `"input"` or `"output"` side of a reply as arrays, whichever form it came in."""
    meta = reply["meta_info"]
    if "logprob_arrays" in meta:
        return meta["logprob_arrays"]["prompt" if side == "input" else "output"]
    skip = int(side == "input")
    tokens, top, chosen = (
        meta.get(f"{side}_{kind}_logprobs", [])[skip:] for kind in ("token", "top", "token_ids")
    )
    return {
        "token_ids": [entry[1] for entry in tokens],
        "logprobs": [entry[0] for entry in tokens],
        "top_ids": [[entry[1] for entry in row] for row in top],
        "top_logprobs": [[entry[0] for entry in row] for row in top],
        "candidate_logprobs": [[entry[0] for entry in row] for row in chosen],
    }


def logprob_fields(reply):
    if isinstance(reply, list):
        return [logprob_fields(part) for part in reply]
    return {key: value for key, value in reply["meta_info"].items() if "logprob" in key}


def check_reply(model, request, reply):
    """Both sides of the reply to `Server.generate(**request)`, against transformers."""
    prompt, output, meta = request["input_ids"], reply["output_ids"], reply["meta_info"]
    if not request.get("return_logprob", True):
        assert not [key for key in meta if "logprob" in key or key.startswith("_ext")]
        return
    shape = request.get("top_logprobs_num", 0), request.get("token_ids_logprob")
    if (start := request.get("logprob_start_len", -1)) >= 0:
        heat = (request.get("custom") or {}).get("prompt_temperature", 1)
        scored = prompt[start + 1 :]
        check_arrays(
            arrays_of(reply, "input"),
            reference(model, prompt[: start + 1], scored, heat),
            scored,
            *shape,
        )
    if output:
        sampling = request.get("sampling", {})
        heat = 1 if sampling.get("top_k") == 1 else sampling.get("temperature") or 1
        check_arrays(
            arrays_of(reply, "output"), reference(model, prompt, output, heat), output, *shape
        )


def random_ids(length, seed, vocab=TINY_VOCAB):
    return np.random.default_rng(seed).integers(3, vocab, length).tolist()


def mixed_requests(count, new, vocab=TINY_VOCAB):
    """Prompts of different lengths; lists, arrays and nothing; greedy and sampled; several k."""
    arrays = {"logprob_arrays": True, "return_entropy": True, "return_ranks": True}
    kinds = [
        {"logprob_start_len": 0},
        {"logprob_start_len": 0, "top_logprobs_num": 3, "custom": arrays},
        {"return_logprob": False},
        {"logprob_start_len": 2, "top_logprobs_num": 5, "token_ids_logprob": [1, vocab - 1]},
        {"top_logprobs_num": 2, "sampling": {"temperature": 0.7}},
        {
            "logprob_start_len": 1,
            "token_ids_logprob": [7],
            "custom": arrays | {"prompt_temperature": 2},
            "sampling": {"temperature": 0.7},
        },
        {"logprob_start_len": 0, "top_logprobs_num": 2, "new": 0},
    ]
    return [
        {"input_ids": random_ids(5 + index, index, vocab), "new": new} | kinds[index % len(kinds)]
        for index in range(count)
    ]


def check_mixed(server, model, count, new, vocab=TINY_VOCAB):
    """Send `mixed_requests` at once, check each, and return their `meta_info`."""
    requests = mixed_requests(count, new, vocab)
    replies = server.together(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply["output_ids"]) == request["new"]
        check_reply(model, request, reply)
    return [reply["meta_info"] for reply in replies]
