"""Prompt and output logprobs, in chunks and under retraction."""

import pytest
from support.scored import EXTRAS, arrays_of, check_arrays, check_mixed, random_ids, reference

pytestmark = pytest.mark.each_release


def test_lists_and_arrays_in_one_batch(server, tiny):
    metas = check_mixed(server, tiny, count=21, new=12)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def test_an_item_of_many_chunks_after_a_cached_context(server, tiny):
    context = random_ids(40, 0)
    for seed in 1, 2:
        ids = random_ids(50, seed)
        result = server.score(context, ids, top_k=4, candidate_ids=[3, 9], **EXTRAS)
        check_arrays(result, reference(tiny, context, ids), ids, 4, [3, 9], asked=EXTRAS)


def test_arrays_in_a_session(server, tiny):
    session, history = server.post("/open_session", capacity_of_str_len=1000), []
    params, arrays = {"id": session}, {"logprob_arrays": True}
    for turn in random_ids(9, 0), random_ids(5, 1):
        reply = server.generate(
            turn, new=3, custom=arrays, session_params=params, logprob_start_len=0
        )
        history, output = history + turn, reply["output_ids"]
        check_arrays(
            arrays_of(reply, "input"), reference(tiny, history[:1], history[1:]), history[1:]
        )
        check_arrays(arrays_of(reply, "output"), reference(tiny, history, output), output)
        history, params = history + output, params | {"rid": reply["meta_info"]["id"]}
    server.post("/close_session", session_id=session)
