"""SGLang's own routes, with lists and with arrays."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.harness import generation
from support.scored import arrays_of, check_mixed, check_reply, close, pick, reference

V, EOS = 50257, 50256
ARRAYS = {"logprob_arrays": True}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"input_ids": [60000]}, "outside the vocabulary"),
        ({"input_ids": None, "text": ""}, "empty"),
        ({"top_logprobs_num": [2]}, "top_logprobs_num"),
        ({"top_logprobs_num": V + 1}, "top_logprobs_num"),
        ({"logprob_start_len": -2}, "logprob_start_len"),
        ({"logprob_start_len": 9, "custom": ARRAYS}, "logprob_start_len"),
        ({"custom": ARRAYS, "return_flat_raw_top_logprobs": True}, "return_flat_raw_top_logprobs"),
        ({"custom": {"logprob_arrays": 1}}, "logprob_arrays"),
        ({"custom": ARRAYS, "return_logprob": False}, "needs return_logprob"),
        ({"custom": {"return_entropy": True}}, "needs logprob_arrays"),
        ({"custom": {"prompt_temperature": 2}, "return_logprob": False}, "needs return_logprob"),
        ({"custom": ARRAYS | {"prompt_temperature": 0}}, "prompt_temperature"),
        ({"custom": {"thinking_token_budget": 8}}, "thinking_start or --reasoning-parser"),
        ({"custom": {"denoising_steps": 2}}, "denoising_steps needs --dllm-algorithm Remasking"),
        ({"custom": {"_ext_request": "{}"}}, "'_ext_request' is private"),
        ({"input_ids": [50257]}, "outside the vocabulary"),
        ({"input_ids": None, "text": ["a", ""]}, "empty"),
        ({"top_logprobs_num": -1}, "top_logprobs_num"),
        ({"input_ids": [[1], [2], [3]], "top_logprobs_num": [1, 2]}, "top_logprobs_num"),
        ({"input_ids": [[1], [2]], "logprob_start_len": [0]}, "logprob_start_len"),
        (
            {"top_logprobs_num": V, "token_ids_logprob": list(range(V)), "new": 1000},
            "the limit is 67108864 values",
        ),
        (
            {"top_logprobs_num": V, "token_ids_logprob": list(range(20000)), "new": None},
            "at each of 1022 tokens",
        ),
        ({"custom": {"_ext_unknown": None}}, "_ext_unknown"),
    ],
)
def test_a_bad_generation_is_refused_by_name(server, request_, words):
    assert words in server.refusal("/generate", **generation(**{"input_ids": [1, 2]} | request_))
    assert len(server.generate([1], new=1)["output_ids"]) == 1


def test_the_last_id_of_the_vocabulary_comes_back(server, model):
    ids = [5, EOS, 6]
    lists = server.generate(ids, logprob_start_len=0)["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in lists] == ids
    assert (
        arrays_of(server.generate(ids, logprob_start_len=0, custom=ARRAYS), "input")["token_ids"]
        == ids[1:]
    )
    assert server.score([], ids)["token_ids"] == ids
    echoed = server.post(
        "/v1/completions", model="gpt2", prompt=ids, echo=True, logprobs=1, max_tokens=1
    )
    logprobs = echoed["choices"][0]["logprobs"]
    assert logprobs["tokens"][:3] == ["&", "<|endoftext|>", "'"]
    close(logprobs["token_logprobs"][1:3], pick(reference(model, ids[:1], ids[1:]), ids[1:]))


def test_a_mixed_batch(server, model):
    check_mixed(server, model, count=14, new=6, vocab=V)


def test_arrays_replace_the_lists(server):
    meta = server.generate([10, 11], new=3, custom=ARRAYS | {"theirs": 1}, top_logprobs_num=2)[
        "meta_info"
    ]
    assert [key for key in meta if "logprob" in key or "_ext" in key] == ["logprob_arrays"]
    assert meta["logprob_arrays"]["prompt"] == {
        "token_ids": [],
        "logprobs": [],
        "top_ids": [],
        "top_logprobs": [],
    }


def test_parallel_samples(server, model):
    request = {"input_ids": [10, 11, 12], "new": 4, "logprob_start_len": 0, "custom": ARRAYS}
    request["sampling"] = {"n": 3, "temperature": 1.0}
    replies = server.generate(**request)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3
    for reply in replies:
        check_reply(model, request, reply)


def test_a_greedy_request_ignores_temperature_beside_a_sampled_one(server, model):
    greedy = {"input_ids": [10, 11], "new": 8, "sampling": {"top_k": 1, "temperature": 0.7}}
    sampled = {"input_ids": [12], "new": 12, "sampling": {"temperature": 1.3, "top_p": 0.9}}
    check_reply(model, greedy, server.generate(**greedy))
    for request, reply in zip([sampled, greedy], server.together([sampled, greedy]), strict=True):
        check_reply(model, request, reply)


def test_chosen_ids_join_a_running_generation(server, model):
    long = {"input_ids": [10, 11], "new": 60}
    late = {"input_ids": [12, 13], "new": 4, "token_ids_logprob": [1, 2]}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.generate, **long)
        time.sleep(0.3)
        check_reply(model, late, server.generate(**late))
    check_reply(model, long, running.result())


@pytest.mark.parametrize("custom", [None, ARRAYS])
def test_a_stream_is_cumulative(server, model, custom):
    request = {
        "input_ids": [10, 11, 12],
        "new": 5,
        "logprob_start_len": 0,
        "top_logprobs_num": 2,
        "custom": custom,
    }
    events = server.generate(**request, stream=True).split("data: ")[1:-1]
    assert len(events) > 1
    for event in events:
        check_reply(model, request, json.loads(event))


@pytest.mark.parametrize("logprobs", [0, 1])
@pytest.mark.parametrize("new", [0, 2])
def test_an_echoed_prompt_has_its_logprobs(server, model, encode, logprobs, new):
    text, ids = "The capital of France", encode("The capital of France")
    body = {"model": "gpt2", "prompt": text, "echo": True, "logprobs": logprobs, "max_tokens": new}
    # The bias picks a whole word, and no part of a character.
    reply = server.post("/v1/completions", **body, logit_bias={"262": 100})
    [choice] = reply["choices"]
    entries = choice["logprobs"]
    assert {len(part) for part in entries.values()} == {len(ids) + new}
    assert "".join(entries["tokens"]) == choice["text"] and choice["text"].startswith(text)
    assert entries["token_logprobs"][0] is None and reply["usage"]["completion_tokens"] == new
    close(entries["token_logprobs"][1:4], pick(reference(model, ids[:1], ids[1:]), ids[1:]))
    assert all(len(top or ()) == logprobs for top in entries["top_logprobs"][1:])


def test_no_tokens_need_an_echo(server):
    assert "max_tokens" in server.refusal("/v1/completions", model="gpt2", prompt="a", max_tokens=0)
