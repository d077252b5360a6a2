"""No request kills the server, or gets a 500."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import FIELDS, KEYS, SCORING, VALUES, check_answered, check_generate, values
from support.guided import check_guided, guided
from support.harness import eight_at_a_time

from sglang_ext.api import wire

# With these on, a key's value reaches the code that uses it.
ON = {"logprob_arrays": True, "guidance_scale": 2, "thinking_token_budget": 1}
ITEM = {"context": [5], "continuation": [6, 7]}


@pytest.fixture(autouse=True)
def still_right(server, tiny):
    yield
    request = guided([5, 6], [7], 2, 3)
    check_guided(tiny, request, server.generate(**request))


@pytest.mark.parametrize("key", KEYS)
def test_each_key(server, key):
    eight_at_a_time(lambda value: check_generate(server, ON | {key: value}), VALUES)


@pytest.mark.parametrize("field", FIELDS)
def test_each_logprob_field(server, field):
    def check(value):
        for batch in False, True:
            check_generate(server, None, {"top_logprobs_num": 1, field: value}, batch)

    eight_at_a_time(check, VALUES)


@pytest.mark.parametrize("field", [*SCORING, *ITEM, "candidate_ids", "negative_context"])
def test_each_scoring_field(server, field):
    def check(value):
        change = {field: value} if field in SCORING else {"items": [ITEM | {field: value}]}
        check_answered(server, "/v1/logprobs", {"items": [ITEM], "guidance_scale": 2} | change)

    eight_at_a_time(check, VALUES)


def test_what_a_router_carries(server):
    def check(value):
        for keys in value, {"guidance_scale": value}:
            check_generate(server, ON, {"session_params": {"custom_params": keys}})
        check_generate(server, None, {"extra_key": wire.CALL_PREFIX + json.dumps(value)})

    eight_at_a_time(check, VALUES)
    check_generate(server, None, {"extra_key": wire.CALL_PREFIX + "\ud800"})
    broken = {"text": "a", "extra_key": wire.CALL_PREFIX + '{"items":[{"continuation":"\ud800"}]}'}
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/generate", content=json.dumps(broken), headers=headers)
    assert response.status_code == 400


@settings(max_examples=200)
@given(
    custom=st.dictionaries(st.sampled_from(KEYS), values, max_size=2),
    on=st.sets(st.sampled_from(sorted(ON))),
    fields=st.dictionaries(st.sampled_from(FIELDS), values, max_size=2),
    batch=st.booleans(),
)
def test_keys_and_fields_together(server, custom, on, fields, batch):
    check_generate(server, {key: ON[key] for key in on} | custom, fields, batch)


@settings(max_examples=200)
@given(
    keys=st.dictionaries(st.sampled_from([*KEYS, "logprobs", "top_logprobs"]), values, max_size=2),
    nested=st.booleans(),
    route=st.sampled_from(["chat/completions", "messages", "responses", "completions"]),
)
def test_the_openai_routes(server, tiny, keys, nested, route):
    body = {"model": "tiny", "max_tokens": 2} | ({"custom_params": keys} if nested else keys)
    own = {
        "completions": {"prompt": "a", "echo": True},
        "responses": {"model": tiny, "input": "a", "max_output_tokens": 4},
    }.get(route, {"messages": [{"role": "user", "content": "a"}]})
    check_answered(server, f"/v1/{route}", body | own)
