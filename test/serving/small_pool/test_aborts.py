"""A scoring call that cannot finish computes no more, and frees its memory."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.scored import random_ids

from sglang_ext import score

ITEMS = [{"continuation": random_ids(200, seed)} for seed in range(1000)]
TOKENS = 200 * 1000

pytestmark = pytest.mark.each_release


def test_a_client_that_leaves_takes_its_items_along(server):
    def call():
        with pytest.raises(TimeoutError):
            score(server.url, ITEMS, timeout=1)

    assert server.prefilled(call) < TOKENS / 10


def test_an_item_that_fails_ends_the_call(server):
    def call():
        before = len(server.log())
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(server.http.post, "/v1/logprobs", json={"items": ITEMS})
            while "Prefill" not in server.log()[before:] and not reply.done():
                time.sleep(0.05)
            server.post("/abort_request", abort_all=True)
        assert reply.result().status_code == httpx.codes.SERVICE_UNAVAILABLE

    assert server.prefilled(call) < TOKENS / 10
