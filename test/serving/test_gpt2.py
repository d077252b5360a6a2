"""GPT-2 on a server started with no flag: the scoring route, SGLang's own, the client, the command."""

import asyncio
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import transformers
from harness import (
    GPT2, arrays_of, check_arrays, check_mixed, check_reply, close, generation, pick,
    random_ids, reference, serve,
)
from hypothesis import given
from hypothesis import strategies as st

from sglang_ext import async_score, score, wire

V, WINDOW, EOS = 50257, 1024, 50256
ARRAYS = {"logprob_arrays": True}
LAMBADA = Path(os.environ.get("LAMBADA", Path(__file__).parents[3] / "shared/data/lambada_test.jsonl"))


@pytest.fixture(scope="module")
def server():
    with serve(GPT2) as server:
        yield server


@pytest.fixture(scope="module")
def encode():
    return transformers.AutoTokenizer.from_pretrained(GPT2).encode


def test_every_field_agrees_with_transformers(server, encode):
    context, continuation = "The capital of France is", " Paris, which lies on the Seine."
    options = {"top_k": 5, "candidate_ids": [0, EOS], "return_entropy": True, "return_ranks": True}
    reply = server.post(
        "/v1/logprobs", items=[{"context": context, "continuation": continuation}],
        temperature=0.7, **options,
    )  # fmt: skip
    [result], ids = reply["results"], encode(continuation)
    check_arrays(result, reference(GPT2, encode(context), ids, 0.7), ids, 5, [0, EOS])
    assert {"entropy", "ranks", "weight_version"} <= result.keys()
    assert result["sum_logprob"] == pytest.approx(sum(result["logprobs"]))
    assert reply["usage"]["prompt_tokens"] == 5 + len(ids)
    assert reply["usage"]["scored_tokens"] == len(ids)


@pytest.mark.parametrize("context", [[10, 11], [], ""])
def test_every_token_is_scored(server, context):
    result = server.score(context, [12, 13, 14])
    check_arrays(result, reference(GPT2, context or [EOS], [12, 13, 14]), [12, 13, 14])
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
def test_the_boundary_between_two_texts(server, encode, context, continuation, fed, scored):
    ids = encode(scored)
    check_arrays(server.score(context, continuation), reference(GPT2, encode(fed), ids), ids)


def test_a_cached_context_is_not_computed_again(server):
    context, endings = random_ids(64, 1, V), {"A": [5, 6, 7], "B": [8, 9]}
    for order in "ABA", "BA":
        server.flush()
        for turn, name in enumerate(order):
            reply = server.post("/v1/logprobs", items=[{"context": context, "continuation": endings[name]}])
            check_arrays(reply["results"][0], reference(GPT2, context, endings[name]), endings[name])
            assert reply["usage"]["cached_tokens"] == (63 if turn else 0)
    salted = server.post("/v1/logprobs", items=[{"context": context, "continuation": [5]}], cache_salt="x")
    assert salted["usage"]["cached_tokens"] == 0


def test_an_item_may_fill_the_window_beside_a_generation(server):
    ids = random_ids(WINDOW + 1, 2, V)
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(server.generate, [1, 2, 3], new=30)
        result = server.score(ids[:1000], ids[1000:])
    check_arrays(result, reference(GPT2, ids[:1000], ids[1000:]), ids[1000:])
    check_reply(GPT2, {"input_ids": [1, 2, 3]}, neighbour.result())


def test_candidates_per_token_and_base64(server):
    each = np.array([[1, 2, 3], [EOS, 5, 5]], np.int32)
    items = [
        {"context": [10], "continuation": [11, 12], "candidate_ids": each.tolist()},
        {"context": [10], "continuation": [11, 12]},
        {"context": wire.encode(np.array([10])), "continuation": [11, 12], "candidate_ids": wire.encode(each)},
    ]
    reply = server.post("/v1/logprobs", items=items, candidate_ids=[7], top_k=2, encoding="base64")
    assert reply["results"][0]["top_logprobs"] | {"data": ""} == {"dtype": "float32", "shape": [2, 2], "data": ""}
    for result, candidates in zip(reply["results"], [each, [7], each], strict=True):
        check_arrays(wire.decode_arrays(result), reference(GPT2, [10], [11, 12]), [11, 12], 2, candidates)


@pytest.mark.parametrize(("text", "k"), [("🙂🚀🧪", 5), ("a b", 1024)])
def test_top_k_has_distinct_ids(server, encode, text, k):
    ids = encode(text)
    check_arrays(server.score("", text, top_k=k), reference(GPT2, [EOS], ids), ids, k)


def test_the_coldest_temperature_is_still_strict_json(server):
    result = server.score([10], [11, 12], temperature=1e-300, top_k=2, return_entropy=True)
    assert [row[0] for row in result["top_logprobs"]] == [0, 0]
    assert all(-math.inf < value < -1e20 for value in [*result["logprobs"], result["sum_logprob"]])


GOOD = {"context": [1], "continuation": [2]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *[({"top_k": k}, "top_k") for k in (-1, 1025, 1000000, "5", True)],
        *[({"candidate_ids": ids}, "candidate_ids") for ids in ([V], [-1], [[1], [1, 2]], [], [1.5])],
        *[({"temperature": value}, "temperature") for value in (0, -1, "1")],
        ({"items": []}, "items"),
        ({"topk": 1}, "topk"),
        ({"encoding": "hex"}, "encoding"),
        ({"guidance_scale": 1.5}, "guidance_scale"),
        ({"lora_path": "absent"}, "LoRA"),
        ({"routed_dp_rank": 3}, "routed_dp_rank"),
        *[
            ({"items": [GOOD, GOOD | item]}, words)
            for item, words in [
                ({"continuation": ""}, "items[1].continuation: is empty"),
                ({"context": "a ", "continuation": ""}, "items[1].continuation: is empty"),
                ({"continuation": [V]}, "items[1].continuation: token id 50257 is outside the vocabulary, 0 to 50256"),
                ({"continuation": [1, True]}, "items[1].continuation"),
                ({"context": [-1]}, "items[1].context"),
                ({"context": 5}, "items[1].context"),
                ({"context": {"dtype": "int32", "shape": [2], "data": "AAAA"}}, "items[1].context"),
                ({"context": [{"role": "nobody"}]}, "items[1]"),
                ({"context": [1] * (WINDOW + 1)}, "items[1]: has 1026 tokens, and the limit is 1025"),
                ({"candidate_ids": [[1], [2]]}, "items[1].candidate_ids: has 2 lists"),
                ({"continuation": [1, 2], "candidate_ids": [[1], [2, 3]]}, "items[1].candidate_ids"),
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
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "data"]), inner),
    max_leaves=5,
)


@given(field=st.sampled_from(["context", "continuation", "candidate_ids"]), value=json_values)
def test_any_item_is_scored_or_refused(server, field, value):
    response = server.http.post("/v1/logprobs", json={"items": [GOOD | {field: value}]})
    assert response.status_code == 200 or (response.status_code == 400 and "items[0]" in response.text)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"input_ids": [60000]}, "outside the vocabulary"),
        ({"input_ids": None, "text": ""}, "empty"),
        ({"top_logprobs_num": [2]}, "top_logprobs_num"),
        ({"top_logprobs_num": V + 1}, "top_logprobs_num"),
        ({"logprob_start_len": -2}, "logprob_start_len"),
        ({"logprob_start_len": 9, "custom": ARRAYS}, "logprob_start_len"),
        ({"custom": {"logprob_arrays": 1}}, "logprob_arrays"),
        ({"custom": ARRAYS, "return_logprob": False}, "needs return_logprob"),
        ({"custom": {"prompt_temperature": 2}}, "needs logprob_arrays"),
        ({"custom": ARRAYS | {"prompt_temperature": 0}}, "prompt_temperature"),
        ({"custom": {"thinking_token_budget": 8}}, "thinking_token_budget"),
        ({"custom": {"_ext_unknown": 1}}, "_ext_unknown"),
        ({"custom": ARRAYS | {"_ext_last_token": V}, "logprob_start_len": 0}, "_ext_last_token"),
        ({"custom": ARRAYS | {"_ext_last_token": 1}, "logprob_start_len": 0, "new": 1}, "_ext_last_token"),
        ({"custom": ARRAYS | {"_ext_last_token": 1}, "logprob_start_len": 0, "input_ids": [1] * 1025}, "1026 tokens"),
        ({"custom": ARRAYS | {"_ext_last_token": 1, "_ext_candidate_ids": "AAAAAA=="}, "logprob_start_len": 0}, "_ext_candidate_ids"),
    ],
)  # fmt: skip
def test_a_bad_generation_is_refused_by_name(server, request_, words):
    assert words in server.refusal("/generate", **generation(**{"input_ids": [1, 2]} | request_))
    assert len(server.generate([1], new=1)["output_ids"]) == 1


def test_the_last_id_of_the_vocabulary_comes_back(server):
    ids = [5, EOS, 6]
    lists = server.generate(ids, logprob_start_len=0)["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in lists] == ids
    assert arrays_of(server.generate(ids, logprob_start_len=0, custom=ARRAYS), "input")["token_ids"] == ids[1:]
    assert server.score([], ids)["token_ids"] == ids
    echoed = server.post("/v1/completions", model="gpt2", prompt=ids, echo=True, logprobs=1, max_tokens=1)
    logprobs = echoed["choices"][0]["logprobs"]
    assert logprobs["tokens"][:3] == ["&", "<|endoftext|>", "'"]
    close(logprobs["token_logprobs"][1:3], pick(reference(GPT2, ids[:1], ids[1:]), ids[1:]))


def test_a_mixed_batch(server):
    check_mixed(server, GPT2, count=14, new=6, vocab=V)


def test_arrays_replace_the_lists(server):
    meta = server.generate([10, 11], new=3, custom=ARRAYS | {"theirs": 1}, top_logprobs_num=2)["meta_info"]
    assert [key for key in meta if "logprob" in key or "_ext" in key] == ["logprob_arrays"]
    assert meta["logprob_arrays"]["prompt"] == {"token_ids": [], "logprobs": [], "top_ids": [], "top_logprobs": []}


def test_parallel_samples(server):
    request = {"input_ids": [10, 11, 12], "new": 4, "logprob_start_len": 0, "custom": ARRAYS}
    request["sampling"] = {"n": 3, "temperature": 1.0}
    replies = server.generate(**request)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3
    for reply in replies:
        check_reply(GPT2, request, reply)


def test_a_greedy_request_ignores_temperature_beside_a_sampled_one(server):
    greedy = {"input_ids": [10, 11], "new": 8, "sampling": {"top_k": 1, "temperature": 0.7}}
    sampled = {"input_ids": [12], "new": 12, "sampling": {"temperature": 1.3, "top_p": 0.9}}
    check_reply(GPT2, greedy, server.generate(**greedy))
    for request, reply in zip([sampled, greedy], server.together([sampled, greedy]), strict=True):
        check_reply(GPT2, request, reply)


def test_chosen_ids_join_a_running_generation(server):
    long = {"input_ids": [10, 11], "new": 60}
    late = {"input_ids": [12, 13], "new": 4, "token_ids_logprob": [1, 2]}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.generate, **long)
        time.sleep(0.3)
        check_reply(GPT2, late, server.generate(**late))
    check_reply(GPT2, long, running.result())


@pytest.mark.parametrize("custom", [None, ARRAYS])
def test_a_stream_is_cumulative(server, custom):
    request = {"input_ids": [10, 11, 12], "new": 5, "logprob_start_len": 0, "top_logprobs_num": 2, "custom": custom}
    events = server.generate(**request, stream=True).split("data: ")[1:-1]
    assert len(events) > 1
    for event in events:
        check_reply(GPT2, request, json.loads(event))


def test_the_python_client(server):
    items = [{"context": np.array([10, 11]), "continuation": [np.int64(12), 13]}, {"continuation": "Hi"}]
    first, second = score(server.url, iter(items), top_k=3, return_ranks=True)
    check_arrays(vars(first), reference(GPT2, [10, 11], [12, 13]), [12, 13], 3)
    assert (first.logprobs.dtype, first.top_ids.shape, second.entropy) == (np.float32, (2, 3), None)
    close(asyncio.run(async_score(server.url + "/v1/", items))[1].logprobs, second.logprobs)
    with pytest.raises(ValueError, match="top_k"):
        score(server.url, items, top_k=-1)
    with pytest.raises(TimeoutError):
        score(server.url, [{"continuation": random_ids(300, 3, V)}], timeout=0.01)


@pytest.mark.skipif(not LAMBADA.exists(), reason="set LAMBADA to the path of lambada_test.jsonl")
def test_lambada(server):
    passages = [json.loads(line)["text"].rpartition(" ") for line in LAMBADA.read_text().splitlines()[:200]]
    scores = score(server.url, [{"context": c, "continuation": " " + word} for c, _, word in passages])
    assert sum(result.is_greedy for result in scores) == 74
    assert math.exp(-np.mean([result.sum_logprob for result in scores])) == pytest.approx(35.736, abs=2e-3)


def command(server, *arguments, stdin=""):
    program = Path(sys.executable).with_name("sglang-ext")
    return subprocess.run(
        [program, "score", *arguments, "--url", server.url], input=stdin, capture_output=True, text=True
    )


def test_the_command_on_plain_text(server, encode):
    texts = [f"Line number {n}." for n in range(11)]
    run = command(server, stdin="\n\n".join(texts))
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [row["text"] for row in rows] == texts
    check_arrays(rows[9]["score"], reference(GPT2, [EOS], encode(texts[9])), encode(texts[9]))
    logprobs = np.concatenate([row["score"]["logprobs"] for row in rows])
    assert f"11 items, 44 tokens, perplexity {math.exp(-logprobs.mean()):.2f}"[:-1] in run.stderr


def test_the_command_keeps_format_1(server, tmp_path):
    """The stored file is also valid input, so scoring it again must give it back."""
    stored = Path(__file__).with_name("score_format_1.jsonl")
    run = command(server, stored, "--top-k", "2", "--output", tmp_path / "out.jsonl")
    assert (run.returncode, run.stdout) == (0, "")

    def rounded(path):
        return [json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-3)) for line in path.read_text().splitlines()]

    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == rounded(stored)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("{oops", "line 3: not JSON"),
        ('{"prompt": "a"}', 'line 3: expected an object with "continuation" or "text"'),
        ('{"text": "a", "score": 0.5}', "line 3: the result would replace"),
        ('{"text": [99999]}', "line 3: continuation: token id 99999"),
    ],
)
def test_the_command_names_a_bad_line(server, second, words):
    run = command(server, stdin='{"text": "a"}\n\n' + second)
    assert run.returncode == 1 and words in run.stderr and "Traceback" not in run.stderr
