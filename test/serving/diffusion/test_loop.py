"""Requests that join, leave and pause while the denoising loop runs."""

import json

import pytest
from support.denoised import check_denoised, denoised
from support.harness import generation
from support.scored import random_ids

pytestmark = pytest.mark.each_release
SLOW = {"remasking_strategy": "sequential"}


def events(server, request, **fields):
    body = generation(**request, stream=True, **fields)
    with server.http.stream("POST", "/generate", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def test_a_quick_request_joins_and_leaves_beside_a_slow_one(server, model):
    """Had its blocks waited for the slow one's, that would have ended first."""
    slow, quick = denoised([5, 6], 100, **SLOW), denoised([7, 8, 9], 100, denoising_steps=1)
    stream = events(server, slow, rid="slow")
    next(stream)
    reply = server.generate(**quick)
    server.post("/abort_request", rid="slow")
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    check_denoised(model, quick, reply)


def test_an_abort_leaves_its_slot_and_its_neighbour_clean(server, model):
    kept = denoised(random_ids(9, 3, 1000), 30, **SLOW)
    doomed = events(server, denoised([8, 9], 150, **SLOW), rid="doomed")
    next(doomed)
    neighbour = events(server, kept)
    next(neighbour)
    server.post("/abort_request", rid="doomed")
    *_, aborted = doomed
    assert aborted["meta_info"]["finish_reason"]["type"] == "abort"
    heirs = [denoised(random_ids(5 + n, n, 1000), 6) for n in range(3)]
    for request, reply in zip(heirs, server.together(heirs), strict=True):
        check_denoised(model, request, reply)
    check_denoised(model, kept, list(neighbour)[-1])
    server.flush()


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_changes_no_token_step_or_logprob(server, model, mode):
    request = denoised(random_ids(7, 4, 1000), 60, **SLOW)
    stream = events(server, request)
    next(stream)
    server.post("/pause_generation", mode=mode)
    server.resume(after=0.3)
    *_, last = stream
    check_denoised(model, request, last)
    assert last["meta_info"]["num_retractions"] == (mode == "retract")
    server.flush()


@pytest.mark.parametrize("new", [6, 7, 10])
def test_the_next_turn_reads_only_stored_blocks_from_the_cache(server, model, new):
    """No pass stores a reply's last block, even where the reply ends with it."""
    server.flush()
    prompt = random_ids(6, 5, 1000)
    output = server.generate(**denoised(prompt, new))["output_ids"]
    turn = denoised([*prompt, *output, 7, 8, 9], 7)
    reply = server.generate(**turn)
    assert reply["meta_info"]["cached_tokens"] == (6 + new - 1) // 4 * 4
    check_denoised(model, turn, reply)


def test_a_running_request_shares_its_prompt(server, model):
    server.flush()
    prompt = random_ids(37, 6, 1000)
    stream = events(server, denoised(prompt, 138, **SLOW), rid="first")
    next(stream), next(stream)
    reply = server.generate(**denoised(prompt, 6))
    server.post("/abort_request", rid="first")
    assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert reply["meta_info"]["cached_tokens"] == 36
    check_denoised(model, denoised(prompt, 6), reply)
    server.flush()
