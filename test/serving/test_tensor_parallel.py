"""Two ranks, a padded vocabulary and no tokenizer."""

import pytest
import torch
from support.budgeted import check_budgets_by_ids
from support.checkpoints import TINY_VOCAB
from support.guided import check_guided_scoring, check_mixed_pairs
from support.harness import RETRACT, serve
from support.packed import check_bulk
from support.scored import (
    EXTRAS,
    check_arrays,
    check_hidden_states,
    check_mixed,
    random_ids,
    reference,
)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


@pytest.fixture(scope="module")
def server(tiny):
    with serve(
        tiny, "--tp-size 2 --skip-tokenizer-init --chunked-prefill-size 16", RETRACT
    ) as server:
        yield server


@pytest.mark.parametrize("k", [0, 7, TINY_VOCAB])
def test_shards_agree_with_transformers(server, tiny, k):
    ids, candidates = [*random_ids(40, k), TINY_VOCAB - 1, 511, 512], [0, 511, 512, TINY_VOCAB - 1]
    result = server.score([], ids, top_k=k, candidate_ids=candidates, **EXTRAS)
    check_arrays(result, reference(tiny, [1], ids), ids, k, candidates, asked=EXTRAS)


def test_many_requests_under_retraction(server, tiny):
    metas = check_mixed(server, tiny, count=32, new=32)
    assert sum(meta["num_retractions"] for meta in metas) > 0


def test_packs(server, tiny):
    check_hidden_states(server, tiny)
    check_bulk(server, tiny)


def test_guidance_and_budgets(server, tiny):
    assert check_mixed_pairs(server, tiny, count=12, new=8) > 0
    check_guided_scoring(server, tiny)
    check_budgets_by_ids(server, tiny)


def test_what_needs_a_tokenizer_or_a_larger_vocabulary_is_refused(server):
    assert "no tokenizer" in server.refusal("/v1/logprobs", items=[{"continuation": "a"}])
    assert "top_k" in server.refusal("/v1/logprobs", items=[{"continuation": [1]}], top_k=1024)
