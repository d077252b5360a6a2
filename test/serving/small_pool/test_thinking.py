"""Thinking budgets in plain decoding, with overlap, chunked prefill and forced retraction."""

import numpy as np
import pytest
from openai import OpenAI
from support.budgeted import budgeted, check_budget_with_a_grammar, check_budgeted, check_budgets
from support.checkpoints import END_THINK, THINK
from support.guided import guided_rows
from support.harness import GPU, generation
from support.looping import check_loops
from support.scored import arrays_of, check_arrays, close, pick, random_ids, reference

pytestmark = pytest.mark.each_release


def test_budgets(server, tiny):
    assert sum(meta["num_retractions"] for meta in check_budgets(server, tiny)) > 0
    check_budget_with_a_grammar(server)


def test_loops_are_ended_under_retraction(server):
    assert sum(meta["num_retractions"] for meta in check_loops(server)) > 0


def test_a_budget_under_guidance(server, tiny):
    prompt, negative = [5, 6, THINK], random_ids(20, 0)
    request = budgeted(prompt, 3, 10, guidance_scale=3, negative_prompt_ids=negative)
    reply = server.generate(**request)
    rows = guided_rows(tiny, prompt, negative, reply["output_ids"], 3)
    assert check_budgeted(tiny, request, reply, rows) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_gets_its_reply_split_at_the_budget(server, stream):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    messages = [{"role": "user", "content": "Why <think>? " + "x" * 100}]
    chat = {"model": "tiny", "messages": messages, "max_tokens": 12, "temperature": 0}
    free = server.post("/v1/chat/completions", **chat | {"max_tokens": 8})["choices"][0]["message"]
    reply = client.chat.completions.create(
        **chat, stream=stream, extra_body={"thinking_token_budget": 8}
    )
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    assert "".join(part.reasoning_content or "" for part in parts) == free["reasoning_content"]
    assert "".join(part.content or "" for part in parts) and not free["content"]
    assert stream or reply.usage.reasoning_tokens == 9  # SGLang counts the end marker


@pytest.mark.parametrize(
    ("keys", "fields", "words"),
    [
        ({"thinking_token_budget": -2}, {}, "thinking_token_budget"),
        ({"thinking_loop_repeats": 2}, {}, "thinking_loop_repeats: must be 0, or at least 3"),
        ({"thinking_close": "Done."}, {}, "must contain the end marker"),
        ({"thinking_start": ""}, {}, "thinking_start"),
        ({"thinking_end": [5000]}, {}, "thinking_end: token id 5000"),
        ({"thinking_exits": "<tool_call>"}, {}, "thinking_exits"),
        ({"thinking_start": "x" * 70}, {}, "the limit is 62"),
        ({}, {"sampling": {"regex": "a"}}, "defer the grammar"),
        (
            {"thinking_close": [END_THINK, 5]},
            {"sampling": {"regex": "a"}, "require_reasoning": True},
            "must end with",
        ),
    ],
)
def test_a_bad_budget_is_refused_by_name(server, keys, fields, words):
    request = budgeted([THINK], 4, 4, **keys) | fields
    assert words in server.refusal("/generate", **generation(**request))


def test_the_sampling_mask_follows_guidance_and_the_budget(server, tiny):
    prompt, negative = [5, 6, THINK], random_ids(20, 0)
    keys = {"guidance_scale": 3, "negative_prompt_ids": negative, "logprob_arrays": True}
    request = budgeted(prompt, 3, 8, **keys) | {"sampling": {"temperature": 2, "top_k": 3}}
    reply = server.generate(**request, logprob_start_len=0, return_sampling_mask=True)
    output, masks = reply["output_ids"], reply["meta_info"]["output_token_sampling_mask"]
    rows = guided_rows(tiny, prompt, negative, output, 3, temperature=2)
    assert check_budgeted(tiny, request, reply, rows) == 1 and masks.pop(3) == [END_THINK]
    rows, output = np.delete(rows, 3, 0), np.delete(output, 3)
    assert GPU or list(map(sorted, masks)) == np.sort(rows.argsort(1)[:, -3:]).tolist()
    close(np.delete(arrays_of(reply, "output")["logprobs"], 3), pick(rows, output))
    check_arrays(arrays_of(reply, "input"), reference(tiny, prompt[:1], prompt[1:]), prompt[1:])
