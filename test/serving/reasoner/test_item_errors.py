"""`on_error`: an item that cannot be scored ends the call, or has an error as its result."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.checkpoints import TINY_VOCAB
from support.packed import bulk_items, requests_in
from support.scored import check_arrays, reference

SCORE, GOOD = "/v1/logprobs", {"context": [5], "continuation": [6, 7]}
USER = {"role": "user", "content": "a"}
# Each has its code, and the field at fault.
BAD = [
    ({"continuation": ""}, "empty_continuation", "continuation"),
    ({"context": [5], "continuation": []}, "empty_continuation", "continuation"),
    ({"continuation": [5, TINY_VOCAB]}, "unknown_token", "continuation"),
    ({"context": [-1], "continuation": "a"}, "unknown_token", "context"),
    (GOOD | {"candidate_ids": [[1], [TINY_VOCAB]]}, "unknown_token", "candidate_ids"),
    (GOOD | {"candidate_ids": [[1]]}, "candidate_count", "candidate_ids"),
    ({"continuation": [5] * 2049}, "too_long", ""),
    ({"continuation": "a " * 2**19}, "too_long", ""),
    (GOOD | {"image_data": "a.png"}, "bad_image", ""),
    ({"context": [5, True], "continuation": [6]}, "invalid_item", "context"),
    ({"continuation": [1.5]}, "invalid_item", "continuation"),
    (GOOD | {"prompt": "a"}, "invalid_item", "prompt"),
    ({"messages": [USER]}, "invalid_item", ""),
    ({"context": "a"}, "invalid_item", ""),
    (None, "invalid_item", ""),
]


@pytest.mark.parametrize(("bad", "code", "field"), BAD, ids=range(len(BAD)))
def test_both_modes_name_the_same_fault(server, bad, code, field):
    refusal = server.http.post(SCORE, json={"items": [GOOD, bad]})
    fields = refusal.json()["item_error"]
    assert refusal.status_code == 400
    assert (fields["code"], fields["field"], fields["index"]) == (code, field, 1)
    message = f"{field}: {fields['cause']}" if field else fields["cause"]
    assert refusal.json()["message"] == f"items[1]{'.' if field else ': '}{message}"
    reply = server.post(SCORE, items=[bad], on_error="skip", return_input_ids=True)
    assert reply["results"] == [{"error": {"code": code, "message": message}}]
    assert not any(reply["usage"].values())


@pytest.mark.each_release
@settings(max_examples=4)
@given(st.integers(0, 10**6), st.dictionaries(st.integers(0, 79), st.sampled_from(BAD), min_size=8))
def test_the_good_items_are_scored_and_packed_in_the_same_call(server, model, seed, bad):
    good = bulk_items(seed, 64)
    items, codes = list(good), [None] * len(good)
    for place, (item, code, _) in bad.items():
        items.insert(place, item)
        codes.insert(place, code)
    reply, requests = requests_in(server, lambda: server.post(SCORE, items=items, on_error="skip"))
    assert [result.get("error", {}).get("code") for result in reply["results"]] == codes
    assert requests < 8
    assert reply["usage"]["scored_tokens"] == sum(len(item["continuation"]) for item in good)
    for item, result in zip(items, reply["results"], strict=True):
        if "error" not in result:
            check_arrays(result, reference(model, *item.values()), item["continuation"])


def test_skipping_under_guidance_and_tokenize_only(server):
    items = [GOOD | {"negative_context": [5] * 2049}, GOOD, {"continuation": ""}]
    long, good, _ = server.post(SCORE, items=items, on_error="skip", guidance_scale=2)["results"]
    assert long["error"]["code"] == "too_long" and good["token_ids"] == [6, 7]
    _, good, empty = server.post(SCORE, items=items, on_error="skip", tokenize_only=True)["results"]
    assert good == {"input_ids": [5, 6, 7], "positions": [1, 2]}
    assert empty["error"]["code"] == "empty_continuation"


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("fault", [{"top_k": -1}, {"lora_path": "absent"}, {"routed_dp_rank": 3}])
def test_a_fault_of_the_call_is_no_items(server, fault, count):
    reply = server.http.post(SCORE, json={"items": [GOOD] * count, "on_error": "skip"} | fault)
    assert reply.status_code == 400 and "item_error" not in reply.json()
