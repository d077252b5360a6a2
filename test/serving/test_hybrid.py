"""Qwen3.5, whose gated delta layers keep a state in place of keys and values."""

import pytest
from support.budgeted import check_budgets_by_ids
from support.checkpoints import tiny_qwen3_5
from support.drafts import CHAIN, add_mtp, tally
from support.guided import check_guided_scoring, check_mixed_pairs
from support.harness import GPU, RETRACT, TOLERANCE, only_models, run_program, serve
from support.packed import check_bulk, check_guided_bulk, check_neighbours, computed_for, questions
from support.scored import check_hidden_states, check_mixed

pytestmark = pytest.mark.each_release
FLAGS = "--reasoning-parser qwen3 --chunked-prefill-size 640"
MODELS = only_models("qwen3_5", "qwen3_5_mtp")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module")
def server(model):
    with serve(model, f"{FLAGS} --max-mamba-cache-size 48", RETRACT | MODELS) as server:
        yield server
        server.flush()  # SGLang stops here if a KV slot or a state has not come back


def test_generation(server, model):
    check_mixed(server, model, count=14, new=12)
    assert check_mixed_pairs(server, model, count=12, new=12, exact=False) > 0
    check_budgets_by_ids(server, model)


def test_scoring(server, model):
    check_guided_scoring(server, model)
    check_bulk(server, model, longest=120)
    check_guided_bulk(server, model)
    # In bfloat16, transformers' own states are off by up to 0.34.
    check_hidden_states(server, model, count=70, length=5, tolerance=2 * TOLERANCE)
    check_neighbours(server, questions(20, root=40, length=30))


def test_a_short_soak(server):
    flags = f"--url {server.url} --requests 120 --distinct 30 --tolerance {TOLERANCE}"
    assert "Every check holds" in run_program("scripts/soak.py", flags)


@pytest.mark.parametrize(
    ("items", "least", "more"),
    [
        (questions(8, root=100, length=31), 100 + 8 * (30 + 4 * 4), 0),  # too few to pack
        (questions(40, root=0, length=200, choices=2), 40 * (199 + 2 * 4), 0),  # too long to pack
        (questions(1, root=0, length=700, choices=30), 699 + 30 * 4, 0),  # longer than a chunk
        (questions(20, root=100, length=31), 100 + 20 * (30 + 4 * 4), 100),  # in two packs
    ],
)
def test_a_shared_context_is_computed_once(server, model, items, least, more):
    more += 63 * len(items) if GPU else 0  # SGLang saves a state there only at multiples of 64
    assert least <= computed_for(server, model, items) <= least + more


def test_packs_without_a_prefix_cache(model):
    with serve(model, f"{FLAGS} --disable-radix-cache", MODELS) as server:
        computed = computed_for(server, model, questions(16, root=0, length=200))
        assert computed == 16 * (199 + 4 * 4)
        check_mixed(server, model, count=7, new=6)


def test_every_feature_with_its_mtp_draft(tmp_path):
    model = add_mtp(tiny_qwen3_5(tmp_path))
    flags = f"{FLAGS} --speculative-algorithm NEXTN {CHAIN} --max-mamba-cache-size 48"
    with serve(model, flags, RETRACT | MODELS) as server:
        metas = check_mixed(server, model, count=14, new=12)
        check_budgets_by_ids(server, model)
        check_guided_scoring(server, model)
        check_mixed_pairs(server, model, count=12, new=12, exact=False)
        check_bulk(server, model)
        computed_for(server, model, questions(8, root=100, length=31))
    assert min(tally(metas)) > 0
