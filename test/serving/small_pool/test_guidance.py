"""Guided pairs under pressure: a small pool, few slots, chunked prefill and forced retraction."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.guided import (
    check_guided,
    check_guided_scoring,
    check_mixed_pairs,
    guided,
    guided_rows,
)
from support.harness import generation
from support.scored import arrays_of, check_arrays, check_reply, random_ids, reference

pytestmark = pytest.mark.each_release


@pytest.mark.parametrize("scale", [0.5, 1.5, 3])
@pytest.mark.parametrize("negative", [0, 7, 23, 40])
def test_alone(server, tiny, scale, negative):
    request = guided(random_ids(24, 0), random_ids(negative, 1) or None, scale, 8)
    check_guided(tiny, request, server.generate(**request), exact=True)


def test_two_hundred_mixed_requests(server, tiny):
    assert check_mixed_pairs(server, tiny, count=200, new=10) > 0


def test_guided_scoring_in_chunks(server, tiny):
    check_guided_scoring(server, tiny)


def test_a_pair_that_fits_one_half_at_a_time_is_refused(server):
    request = guided(random_ids(200, 0), random_ids(200, 1), 2, 4)
    assert "KV pool together" in server.refusal("/generate", **generation(**request))
    request = guided([5], random_ids(320, 1), 2, 4)
    assert "negative prompt needs 320" in server.refusal("/generate", **generation(**request))


def test_the_output_is_capped_to_what_both_halves_fit(server, tiny):
    request = guided(random_ids(140, 0), random_ids(140, 1), 2, 100)
    reply = server.generate(**request)
    assert (
        len(reply["output_ids"]) == 17 and reply["meta_info"]["finish_reason"]["type"] == "length"
    )
    check_guided(tiny, request, reply)


@pytest.mark.parametrize("aborted", [False, True])
def test_the_prefix_cache_is_not_poisoned(server, tiny, aborted):
    """The shadow is prefilled in an earlier batch, so its first token on the host is its own."""
    negative = random_ids(16, 2 + aborted)
    request = guided(random_ids(12, 4), negative, 3, 100 if aborted else 3, rid="pair")
    if aborted:
        with server.http.stream("POST", "/generate", json=generation(**request, stream=True)) as r:
            lines = r.iter_lines()
            for _ in range(6):
                next(lines)
            server.post("/abort_request", rid="pair")
            list(lines)
        request = guided(request["input_ids"], negative, 3, 3)
    output = server.generate(**request)["output_ids"]
    [own] = server.generate(negative, new=1)["output_ids"]
    assert own != output[0]
    plain = {"input_ids": [*negative, own, *output[1:]], "new": 3}
    check_reply(tiny, plain, server.generate(**plain))


def test_aborts_at_any_moment_spare_the_neighbours(server, tiny):
    outcomes = set()
    for turn in range(12):
        requests = [
            guided(random_ids(40, turn), random_ids(50, 50 + turn), 3, 12, rid=f"victim{turn}"),
            guided(random_ids(9, turn), None, 1.5, 6),
            {"input_ids": random_ids(20, turn), "new": 6},
        ]
        with ThreadPoolExecutor() as pool:
            replies = pool.submit(server.together, requests)
            time.sleep(0.01 + 0.02 * turn)
            server.post("/abort_request", rid=f"victim{turn}")
        victim, *others = replies.result()
        outcomes.add(victim["meta_info"]["finish_reason"]["type"])
        if victim["output_ids"]:
            check_guided(tiny, requests[0] | {"return_logprob": False}, victim)
        for request, reply in zip(requests[1:], others, strict=True):
            check_guided(tiny, request, reply)
        server.flush()
    assert "abort" in outcomes


def test_pausing_with_retraction(server, tiny):
    with ThreadPoolExecutor() as pool:
        work = [
            pool.submit(check_guided_scoring, server, tiny),
            pool.submit(check_mixed_pairs, server, tiny, 12, 10, exact=False),
        ]
        for _ in range(10):
            time.sleep(0.03)
            server.post("/pause_generation", mode="retract")
            server.post("/continue_generation")
    assert work[0].result() is None and work[1].result() > 0


def test_a_shared_negative_prompt_is_computed_once(server):
    def work():
        keys = {"guidance_scale": 2, "negative_prompt_ids": random_ids(60, 0)}
        server.generate([[5 + index] for index in range(6)], new=1, custom=keys)

    assert 60 <= server.prefilled(work) <= 60 + 2 * 6


def test_a_custom_processor_comes_after_guidance_and_before_a_budget(server, tiny):
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    prompt, first = [10, 11, 7], guided_rows(tiny, [10, 11, 7], [12], [0], 2).argmax()
    keys = {"token_ids": [int(first), 9], "logprob_arrays": True, "thinking_token_budget": 3}
    keys |= {"thinking_start": [7], "thinking_end": [9]}
    reply = server.generate(
        **guided(prompt, [12], 2, 4, custom=keys, logprob_start_len=0),
        custom_logit_processor=DisallowedTokensLogitsProcessor.to_str(),
    )
    *thought, forced = reply["output_ids"]
    rows = guided_rows(tiny, prompt, [12], thought, 2)
    rows[:, [first, 9]] = -np.inf
    assert (thought, forced) == (rows.argmax(1).tolist(), 9)
    check_arrays(arrays_of(reply, "input"), reference(tiny, prompt[:1], prompt[1:]), prompt[1:])
