"""A prefill server and a decode server. Only the wire between them is a stand-in."""

import contextlib
import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.budgeted import budgeted, check_budgets, check_budgets_by_ids
from support.guided import guided
from support.harness import GPU, RETRACT, STOCK, Server, free_port, generation, serve
from support.looping import check_loops
from support.packed import check_bulk
from support.scored import EXTRAS, check_hidden_states, check_reply, random_ids

pytestmark = [pytest.mark.each_release, pytest.mark.skipif(GPU, reason="the wire is for a CPU")]
FLAGS = "--reasoning-parser qwen3 --disaggregation-transfer-backend mooncake_tcp"
FLAGS += " --disable-overlap-schedule --disaggregation-decode-retraction-backup cpu_tensor"
ROOMS = itertools.count(1)


class Pair(Server):
    """Sends each request to both servers, as SGLang's router does, and gives the decode reply."""

    def __init__(self, prefill, port, decode):
        super().__init__(decode.url)
        self.prefill, self.port = prefill, port

    def post(self, path, **body):
        return self._both(super().post, path, body)

    def refusal(self, path, **body):
        return self._both(super().refusal, path, body)

    def _both(self, send, path, body):
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port}
        body["bootstrap_room"] = next(ROOMS)
        with ThreadPoolExecutor() as pool:
            pool.submit(self.prefill.http.post, path, json=body)
            return send(path, **body)


@pytest.fixture(scope="module")
def start(tiny):
    def started(mode, env):
        flags = f"{FLAGS} --disaggregation-mode {mode}"
        flags += f" --disaggregation-bootstrap-port {(port := free_port())}"
        env |= {"WIRE_FOLDER": folder, "SGLANG_HOST_IP": "127.0.0.1"}
        return servers.enter_context(
            serve(tiny, flags, env, module="support.unix_wire_server")
        ), port

    # A socket's path is short.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        yield started


@pytest.fixture(scope="module")
def decode(start):
    return start("decode", {**RETRACT})[0]


@pytest.fixture(scope="module")
def pair(start, decode):
    return Pair(*start("prefill", {}), decode)


def test_only_the_prefill_server_scores(pair, decode, tiny):
    check_bulk(pair.prefill, tiny)
    check_hidden_states(pair.prefill, tiny)
    body = {"items": [{"context": [5], "continuation": [6]}]}
    assert "to a prefill server" in decode.refusal("/v1/logprobs", **body)
    assert "--disaggregation-mode" in pair.prefill.refusal("/v1/logprobs", **body, guidance_scale=2)


def test_output_logprobs_as_lists_and_as_arrays(pair, tiny):
    arrays = {"custom": {"logprob_arrays": True} | EXTRAS, "token_ids_logprob": [7]}
    requests = [
        {"input_ids": random_ids(5 + k, k), "new": new, "top_logprobs_num": k} | kind
        for k, new, kind in itertools.product((0, 3, 125), (1, 12), ({}, arrays))
    ]
    replies = pair.together(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert len(reply["output_ids"]) == request["new"]
        check_reply(tiny, request, reply)


def test_budgets_span_the_hand_over_and_retraction(pair, tiny):
    assert sum(meta["num_retractions"] for meta in check_budgets(pair, tiny)) > 0
    check_budgets_by_ids(pair, tiny)  # with a budget of 0, and a close of three tokens
    check_loops(pair)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (guided([5], None, 2, 4), "guidance_scale cannot be combined with --disaggregation-mode"),
        ({"logprob_start_len": 0}, "cannot cover the prompt"),
        ({"top_logprobs_num": 126}, "room for 1 fewer values"),
    ],
)
def test_what_cannot_be_right_is_refused(pair, request_, cause):
    request = {"input_ids": [5, 6], "new": 2, "custom": {"logprob_arrays": True}} | request_
    assert cause in pair.refusal("/generate", **generation(**request))


def test_a_prefill_server_without_the_plugin_is_named(start, decode, tiny):
    pair = Pair(*start("prefill", {**STOCK}), decode)
    assert "without sglang-ext" in pair.refusal("/generate", **generation(**budgeted([5], 0, 4)))
    check_reply(tiny, request := {"input_ids": [5, 6], "new": 4}, pair.generate(**request))
