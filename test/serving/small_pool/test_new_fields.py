"""Request fields that came with SGLang 1.0."""

import pytest
from support.guided import guided
from support.harness import BEFORE_1_0, generation
from support.scored import arrays_of, check_reply, close, pick, random_ids, reference

pytestmark = [pytest.mark.each_release, pytest.mark.skipif(BEFORE_1_0, reason="needs SGLang 1.0")]


def test_rows_of_candidates_are_sglangs_even_in_a_batch_with_our_prompts(server, tiny):
    ids = random_ids(6, 0)
    rows = [[token, 7] for token in ids[1:]]
    theirs = {"input_ids": ids, "logprob_start_len": 0, "token_ids_logprob_rows": rows}
    ours = {"input_ids": random_ids(5, 1), "new": 2, "logprob_start_len": 0, "top_logprobs_num": 2}
    for _ in range(3):
        server.post("/pause_generation", mode="in_place")
        replies = server.together([ours, theirs, ours], then=lambda: server.resume(after=0.3))
        expected = reference(tiny, ids[:1], ids[1:])
        close(arrays_of(replies[1], "input")["logprobs"], pick(expected, ids[1:]))
        close(arrays_of(replies[1], "input")["candidate_logprobs"], pick(expected, rows))
        check_reply(tiny, ours, replies[0])
        check_reply(tiny, ours, replies[2])


def test_what_they_rule_out_is_refused_by_name(server):
    request = generation([5, 6], custom={"logprob_arrays": True}, logprob_start_len=0)
    assert "token_ids_logprob_rows" in server.refusal(
        "/generate", **request, token_ids_logprob_rows=[[6]]
    )
    request = generation(**guided([5, 6], [7], 2, 2), bidir_prefix_len=1)
    assert "bidir_prefix_len" in server.refusal("/generate", **request)
