"""Two pipeline stages: the last has the head, and the first replies."""

import pytest
import torch
from support.budgeted import budgeted, check_budgets, check_budgets_by_ids
from support.guided import guided
from support.harness import generation, serve
from support.scored import (
    EXTRAS,
    check_arrays,
    check_hidden_states,
    check_mixed,
    random_ids,
    reference,
)

pytestmark = [
    pytest.mark.each_release,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none"),
]


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--pp-size 2 --chunked-prefill-size 16 --reasoning-parser qwen3"
    with serve(tiny, flags, {"SGLANG_PP_SKIP_PURE_CHUNKED_OUTPUT_COMM": "1"}) as server:
        yield server


def test_a_key_that_asks_for_nothing_is_served(server):
    reply = server.post("/v1/completions", model="tiny", prompt="a", max_tokens=2, guidance_scale=1)
    assert reply["usage"]["completion_tokens"] == 2


def test_scoring_in_chunks_and_after_a_shared_context(server, tiny):
    context, options = random_ids(40, 0), {"top_k": 3, "candidate_ids": [4]} | EXTRAS
    items = [{"context": context, "continuation": random_ids(n, n)} for n in (70, 1, 5, 33)]
    reply = server.post("/v1/logprobs", items=items, **options)
    for item, result in zip(items, reply["results"], strict=True):
        rows = reference(tiny, *item.values())
        check_arrays(result, rows, item["continuation"], 3, [4], asked=options)
    assert reply["usage"]["cached_tokens"] >= 3 * 39


def test_lists_and_arrays_of_prompts_and_outputs(server, tiny):
    check_mixed(server, tiny, count=21, new=8)
    check_hidden_states(server, tiny)
    server.flush()


def test_budgets(server, tiny):
    check_budgets(server, tiny)
    check_budgets_by_ids(server, tiny)


def test_guidance_and_loops_are_refused(server):
    for request in guided([5], None, 2, 4), budgeted([5], 1, 4, thinking_loop_repeats=3):
        assert "--pp-size" in server.refusal("/generate", **generation(**request))
