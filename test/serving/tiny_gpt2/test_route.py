"""`POST /v1/logprobs`."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scored import check_arrays, check_reply, close, head_inputs, random_ids, reference

from sglang_ext.api import wire

V, WINDOW, EOS = 50257, 1024, 50256


def test_every_field_agrees_with_transformers(server, model, encode):
    context, continuation = "The capital of France is", " Paris, which lies on the Seine."
    options = {"top_k": 5, "candidate_ids": [0, EOS], "return_entropy": True, "return_ranks": True}
    reply = server.post(
        "/v1/logprobs", items=[{"context": context, "continuation": continuation}],
        temperature=0.7, **options,
    )  # fmt: skip
    [result], ids = reply["results"], encode(continuation)
    check_arrays(result, reference(model, encode(context), ids, 0.7), ids, 5, [0, EOS])
    assert {"entropy", "ranks", "weight_version"} <= result.keys()
    assert result["sum_logprob"] == pytest.approx(sum(result["logprobs"]))
    assert reply["usage"]["prompt_tokens"] == 5 + len(ids)
    assert reply["usage"]["scored_tokens"] == len(ids)


@pytest.mark.parametrize("context", [[10, 11], [], ""])
def test_every_token_is_scored(server, model, context):
    result = server.score(context, [12, 13, 14])
    check_arrays(result, reference(model, context or [EOS], [12, 13, 14]), [12, 13, 14])
    assert result.keys() == {"token_ids", "logprobs", "sum_logprob", "is_greedy", "weight_version"}


def test_is_greedy_needs_every_token(server):
    greedy = server.generate([10, 11], new=4)["output_ids"]
    assert server.score([10, 11], greedy)["is_greedy"] is True
    assert server.score([10, 11], [*greedy[:3], 12345])["is_greedy"] is False


@pytest.mark.parametrize(
    ("context", "continuation", "fed", "scored"),
    [
        ("The answer is ", "yes", "The answer is", " yes"),
        ("call >>>", "all", "call >>>", "all"),
        ("call >>>", "get_weather", "call >>>", "get_weather"),
        ("Hel", "lo", "Hel", "lo"),  # together they are one token, so the cut leaves nothing
        (" ", "yes", "<|endoftext|>", " yes"),
    ],
)
def test_the_boundary_between_two_texts(server, model, encode, context, continuation, fed, scored):
    ids = encode(scored)
    check_arrays(server.score(context, continuation), reference(model, encode(fed), ids), ids)


def test_a_cached_context_is_not_computed_again(server, model):
    context, endings = random_ids(64, 1, V), {"A": [5, 6, 7], "B": [8, 9]}
    for order in "ABA", "BA":
        server.flush()
        for turn, name in enumerate(order):
            reply = server.post(
                "/v1/logprobs", items=[{"context": context, "continuation": endings[name]}]
            )
            check_arrays(
                reply["results"][0], reference(model, context, endings[name]), endings[name]
            )
            assert reply["usage"]["cached_tokens"] == (63 if turn else 0)
    salted = server.post(
        "/v1/logprobs", items=[{"context": context, "continuation": [5]}], cache_salt="x"
    )
    assert salted["usage"]["cached_tokens"] == 0


def test_an_item_may_fill_the_window_beside_a_generation(server, model):
    ids = random_ids(WINDOW + 1, 2, V)
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(server.generate, [1, 2, 3], new=30)
        result = server.score(ids[:1000], ids[1000:])
    check_arrays(result, reference(model, ids[:1000], ids[1000:]), ids[1000:])
    check_reply(model, {"input_ids": [1, 2, 3]}, neighbour.result())


def test_candidates_per_token_and_base64(server, model):
    each = np.array([[1, 2, 3], [EOS, 5, 5]], np.int32)
    items = [
        {"context": [10], "continuation": [11, 12], "candidate_ids": each.tolist()},
        {"context": [10], "continuation": [11, 12]},
        {
            "context": wire.encode(np.array([10])),
            "continuation": [11, 12],
            "candidate_ids": wire.encode(each),
        },
    ]
    reply = server.post("/v1/logprobs", items=items, candidate_ids=[7], top_k=2, encoding="base64")
    assert reply["results"][0]["top_logprobs"] | {"data": ""} == {
        "dtype": "float32",
        "shape": [2, 2],
        "data": "",
    }
    for result, candidates in zip(reply["results"], [each, [7], each], strict=True):
        check_arrays(
            wire.decode_arrays(result), reference(model, [10], [11, 12]), [11, 12], 2, candidates
        )


@pytest.mark.parametrize("encoding", ["json", "base64"])
def test_a_reply_in_msgpack_has_arrays_and_errors(server, model, encoding):
    items = [{"context": [10], "continuation": [11, 12]}, {"continuation": [-1]}]
    body = {"items": items, "top_k": 2, "encoding": encoding} | dict.fromkeys(
        ("return_entropy", "return_ranks", "return_input_ids", "return_hidden_states"), True
    )
    post = partial(server.http.post, "/v1/logprobs", headers={"Accept": wire.MSGPACK})
    good, bad = wire.unpack(post(json=body | {"on_error": "skip"}).content)["results"]
    check_arrays(good, reference(model, [10], [11, 12]), [11, 12], 2, asked=body)
    close(good["hidden_states"], head_inputs(model, [10], [11, 12]))
    assert good["input_ids"].tolist() == [10, 11, 12] and bad["error"]["code"] == "unknown_token"
    assert post(json=body).json()["item_error"]["index"] == 1


@pytest.mark.parametrize(("text", "k"), [("🙂🚀🧪", 5), ("a b", 1024)])
def test_top_k_has_distinct_ids(server, model, encode, text, k):
    ids = encode(text)
    check_arrays(server.score("", text, top_k=k), reference(model, [EOS], ids), ids, k)


def test_the_coldest_temperature_is_still_strict_json(server):
    result = server.score([10], [11, 12], temperature=1e-300, top_k=2, return_entropy=True)
    assert [row[0] for row in result["top_logprobs"]] == [0, 0]
    assert all(-math.inf < value < -1e20 for value in [*result["logprobs"], result["sum_logprob"]])


GOOD = {"context": [1], "continuation": [2]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *[({"top_k": k}, "top_k") for k in (-1, 1025, 1000000, "5", True)],
        *[
            ({"candidate_ids": ids}, "candidate_ids")
            for ids in ([V], [-1], [[1], [1, 2]], [], [1.5])
        ],
        *[({"temperature": value}, "temperature") for value in (0, -1, "1")],
        ({"items": []}, "items"),
        ({"topk": 1}, "topk"),
        ({"encoding": "hex"}, "encoding"),
        ({"guidance_scale": 101}, "guidance_scale"),
        ({"lora_path": "absent"}, "LoRA"),
        ({"routed_dp_rank": 3}, "routed_dp_rank"),
        *[
            ({"items": [GOOD, GOOD | item]}, words)
            for item, words in [
                ({"continuation": ""}, "items[1].continuation: is empty"),
                ({"context": "a ", "continuation": ""}, "items[1].continuation: is empty"),
                (
                    {"continuation": [V]},
                    "items[1].continuation: token id 50257 is outside the vocabulary, 0 to 50256",
                ),
                ({"continuation": [1, True]}, "items[1].continuation"),
                ({"context": [-1]}, "items[1].context"),
                ({"context": 5}, "items[1].context"),
                ({"context": {"dtype": "int32", "shape": [2], "data": "AAAA"}}, "items[1].context"),
                ({"context": [{"role": "nobody"}]}, "items[1]"),
                (
                    {"context": [1] * (WINDOW + 1)},
                    "items[1]: has 1026 tokens, and the limit is 1025",
                ),
                ({"candidate_ids": [[1], [2]]}, "items[1].candidate_ids: has 2 lists"),
                (
                    {"continuation": [1, 2], "candidate_ids": [[1], [2, 3]]},
                    "items[1].candidate_ids",
                ),
                ({"prompt": "a"}, "items[1].prompt"),
            ]
        ],
    ],
)
def test_a_bad_call_is_refused_by_name(server, change, words):
    assert words in server.refusal("/v1/logprobs", **{"items": [GOOD]} | change)
    assert len(server.score([1], [2])["logprobs"]) == 1


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 2**63) | st.floats(-2, 2) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "data"]), inner)
    ),
    max_leaves=5,
)


@given(field=st.sampled_from(["context", "continuation", "candidate_ids"]), value=json_values)
def test_any_item_is_scored_or_refused(server, field, value):
    response = server.http.post("/v1/logprobs", json={"items": [GOOD | {field: value}]})
    assert response.status_code == 200 or (
        response.status_code == 400 and "items[0]" in response.text
    )
