"""What trainers ask a teacher for: hidden states, vLLM's format, and candidates by position."""

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import TINY_VOCAB
from support.harness import BEFORE_1_0, GPU, generation
from support.scored import (
    arrays_of,
    check_arrays,
    check_hidden_states,
    check_reply,
    close,
    head_inputs,
    pick,
    random_ids,
    reference,
)

from sglang_ext.api import wire

pytestmark = pytest.mark.each_release
POSITIONS, ROWS = "token_ids_logprob_positions", "token_ids_logprob_rows"


@pytest.mark.parametrize(("count", "length"), [(3, 40), (70, 5)], ids=["chunks", "packs"])
def test_hidden_states(server, tiny, count, length):
    check_hidden_states(server, tiny, count, length)


def test_the_forms_of_hidden_states(server, tiny):
    ids, asked = random_ids(9, 0), {"return_hidden_states": True}
    listed = server.score(ids[:3], ids[3:], **asked)["hidden_states"]
    close(listed, head_inputs(tiny, ids[:3], ids[3:]))
    encoded = server.score(ids[:3], ids[3:], encoding="base64", **asked)["hidden_states"]
    assert (encoded["dtype"], encoded["shape"]) == ("bfloat16" if GPU else "float32", [6, 256])
    close(wire.widen(wire.decode(encoded)), listed)
    assert "hidden_states" not in server.score(ids[:3], ids[3:])


def test_hidden_states_count_as_values_and_are_not_guided(server):
    items = [{"context": [5], "continuation": [6] * 200}] * 1311
    message = server.refusal("/v1/logprobs", items=items, return_hidden_states=True)
    assert message.startswith("items[1310]") and "hidden size" in message
    guided = {"return_hidden_states": True, "guidance_scale": 2}
    assert "guidance_scale" in server.refusal("/v1/logprobs", items=items[:1], **guided)


def check_prompt_logprobs(positions, model, ids, k, temperature=1.0):
    """vLLM's shape: the token itself, then the top k by rank, of which it may be one."""
    assert positions[0] is None and len(positions) == len(ids)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = reference(model, ids[:1], ids[1:], temperature)
    for token, entries, row in zip(ids[1:], positions[1:], rows, strict=False):
        listed, (own, *others) = list(map(int, entries)), entries.values()
        assert listed[0] == token and list(own) == ["logprob", "rank", "decoded_token"]
        close([entry["logprob"] for entry in entries.values()], row[listed])
        close(-np.sort(-row)[[entry["rank"] - 1 for entry in entries.values()]], row[listed])
        assert [entry["rank"] for entry in others] == [
            r for r in range(1, k + 1) if r != own["rank"]
        ]
        assert own["decoded_token"] == tokenizer.decode([token])


@pytest.mark.parametrize(("k", "outputs"), [(0, None), (4, None), (2, 5), (5, 2), (-1, None)])
def test_prompt_logprobs_of_completions(server, tiny, k, outputs):
    likely = random_ids(20, 1)
    likely += server.generate(likely, new=3)["output_ids"]
    prompts = [likely, [7], random_ids(4, 2)]
    body = {"prompt": prompts, "max_tokens": 2, "temperature": 0, "n": 2, "logprobs": outputs}
    plain = server.post("/v1/completions", **body)["choices"]
    choices = server.post("/v1/completions", **body, prompt_logprobs=k)["choices"]
    for index, (choice, without) in enumerate(zip(choices, plain, strict=True)):
        positions = choice.pop("prompt_logprobs")
        check_prompt_logprobs(positions, tiny, prompts[index // 2], TINY_VOCAB if k < 0 else k)
        ours, theirs = choice.pop("logprobs"), without.pop("logprobs")
        assert GPU or choice == without
        assert (ours is None) == (outputs is None)
        if outputs and not GPU:
            assert list(map(list, ours["top_logprobs"])) == list(map(list, theirs["top_logprobs"]))


def test_prompt_logprobs_beside_an_echo_and_a_temperature(server, tiny):
    ids = random_ids(6, 3)
    body = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 1, "prompt_temperature": 2}
    [choice] = server.post("/v1/completions", **body, prompt_logprobs=3)["choices"]
    check_prompt_logprobs(choice["prompt_logprobs"], tiny, ids, 3, temperature=2)
    assert [len(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [1] * 5


def test_prompt_logprobs_of_a_chat(server, tiny):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 4, "thinking_token_budget": 1}
    reply = server.post("/v1/chat/completions", **body, prompt_logprobs=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    check_prompt_logprobs(reply["prompt_logprobs"], tiny, ids, 2)
    [choice] = reply["choices"]
    assert choice["logprobs"] is None and choice["thinking_forced"] == 1
    assert "prompt_logprobs" not in server.post("/v1/chat/completions", **body)


@pytest.mark.parametrize(
    "bad",
    [{"prompt_logprobs": k} for k in (-2, TINY_VOCAB + 1, "3", 1.5, True, [1])]
    + [{"prompt_logprobs": 1, "stream": True}],
)
def test_bad_prompt_logprobs_are_named(server, bad):
    assert "prompt_logprobs" in server.refusal(
        "/v1/completions", prompt=[5, 6], max_tokens=1, **bad
    )


def check_rows(reply, model, ids, start, rows, temperature=1.0):
    first, *found = reply["meta_info"]["input_token_ids_logprobs"]
    expected = reference(model, ids[: start + 1], ids[start + 1 :], temperature)
    assert first is None and len(found) == len(rows)
    for entries, row, logprobs in zip(found, rows, expected, strict=False):
        assert [entry[1] for entry in entries or ()] == row and (entries is None) == (not row)
        close([entry[0] for entry in entries or ()], logprobs[row])


@settings(max_examples=12)
@given(
    lists=st.lists(st.lists(st.integers(0, TINY_VOCAB - 1), max_size=5), min_size=2, max_size=40),
    start=st.integers(0, 20),
    field=st.sampled_from([POSITIONS, ROWS]),
)
def test_candidates_by_position_beside_other_prompts(server, tiny, lists, start, field):
    ids, start = random_ids(len(lists), start), start % len(lists)
    rows, custom = lists[start + 1 :], {"prompt_temperature": 2} if start % 2 else None
    request = {"input_ids": ids, "logprob_start_len": start, "custom": custom}
    other = {"input_ids": random_ids(5, 1), "new": 2, "logprob_start_len": 0}
    other["token_ids_logprob"] = [3, 4]
    replies = server.together([request | {field: rows if field == ROWS else lists}, other])
    check_rows(replies[0], tiny, ids, start, rows, 2 if custom else 1)
    check_reply(tiny, other, replies[1])
    if rows:
        check_reply(tiny, request, replies[0])


def test_positions_in_a_batch_in_a_stream_and_as_arrays(server, tiny):
    prompts = [random_ids(4, 0), random_ids(20, 1)]
    lists = [[[token, 7] for token in ids] for ids in prompts]
    replies = server.generate(prompts, logprob_start_len=0, **{POSITIONS: lists})
    for reply, ids, own in zip(replies, prompts, lists, strict=True):
        check_rows(reply, tiny, ids, 0, own[1:])
    *_, last = server.stream(ids, new=3, logprob_start_len=0, **{POSITIONS: own})
    check_rows(last, tiny, ids, 0, own[1:])
    arrays = {"logprob_start_len": 0, "custom": {"logprob_arrays": True}, ROWS: own[1:]}
    found, expected = server.generate(ids, **arrays), reference(tiny, ids[:1], ids[1:])
    check_arrays(arrays_of(found, "input"), expected, ids[1:])
    close(arrays_of(found, "input")["candidate_logprobs"], pick(expected, own[1:]))


@pytest.mark.parametrize("field", [POSITIONS, ROWS])
@pytest.mark.parametrize(
    "bad",
    [
        {"lists": [[1]]},
        {"lists": 3},
        {"last": [TINY_VOCAB]},
        {"last": [-1]},
        {"last": [2**70]},
        {"last": [[1]]},
        {"last": None},
        {"return_logprob": False},
        {"logprob_start_len": -1},
        {"token_ids_logprob": [1]},
        {"last": [1, 2], "custom": {"logprob_arrays": True}},
        {"input_ids": [[5, 6, 7]] * 4},
        {"sampling": {"n": 2}},
        {POSITIONS: [[1]] * 3, ROWS: [[1]] * 2},
    ],
)
def test_bad_candidates_are_named(server, field, bad):
    fields = {"input_ids": [5, 6, 7], "logprob_start_len": 0} | bad
    lists = [[1]] * (2 if field == POSITIONS else 1) + [fields.pop("last", [1])]
    lists = fields.pop("lists", lists)
    response = server.http.post("/generate", json=generation(**{field: lists} | fields))
    assert response.status_code == 400
    assert field in response.text or (field == ROWS and not BEFORE_1_0)
