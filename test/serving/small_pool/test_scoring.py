"""Prompt and output logprobs, in chunks and under retraction."""

import pytest
from support.scored import check_arrays, check_mixed, random_ids, reference

pytestmark = pytest.mark.each_release


def test_lists_and_arrays_in_one_batch(server, tiny):
    metas = check_mixed(server, tiny, count=21, new=12)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def test_an_item_of_many_chunks_after_a_cached_context(server, tiny):
    context, extras = random_ids(40, 0), {"return_entropy": True, "return_ranks": True}
    for seed in 1, 2:
        ids = random_ids(50, seed)
        result = server.score(context, ids, top_k=4, candidate_ids=[3, 9], **extras)
        check_arrays(result, reference(tiny, context, ids), ids, 4, [3, 9])
