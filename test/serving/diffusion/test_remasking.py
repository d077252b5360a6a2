"""`--dllm-algorithm Remasking`."""

from collections import Counter

import numpy as np
import pytest
import torch
from matplotlib import colormaps, image
from scipy.special import softmax
from scipy.stats import chisquare
from support.checkpoints import SDAR_MASK
from support.denoised import (
    STRATEGIES,
    block_flag,
    block_logprobs,
    check_denoised,
    check_long_blocks,
    check_mixed_blocks,
    denoised,
    greedy,
    mixed_blocks,
)
from support.fuzzing import VALUES, check_generate
from support.harness import GPU, eight_at_a_time, generation, run_program, serve
from support.probes import DENOISING, check_twins
from support.scored import arrays_of, random_ids

from sglang_ext.api.params import DIFFUSION_KEYS

PROMPT = random_ids(6, 0, 1000)


def trace(reply):
    return reply["output_ids"], reply["meta_info"]["first_unmask_steps"]


@pytest.mark.each_release
def test_every_setting_in_one_batch(server, model):
    for _ in range(2):
        check_mixed_blocks(server, model)
    check_twins(server, "remasking")


def test_the_strategies_differ_on_this_model(server, model):
    requests = [denoised(PROMPT, 18, remasking_strategy=name) for name in STRATEGIES]
    replies = server.together(requests)
    for request, reply in zip(requests, replies, strict=True):
        check_denoised(model, request, reply)
    assert len({str(trace(reply)) for reply in replies}) == 4


def test_a_cached_prompt_and_a_plain_request(server, model):
    prompt = random_ids(22, 1, 1000)
    first, again = (server.generate(**denoised(prompt, 6)) for _ in range(2))
    check_denoised(model, denoised(prompt, 6), again)
    assert again["meta_info"]["cached_tokens"] > 0
    plain = server.generate(prompt, new=6, return_logprob=False)
    assert plain["output_ids"] == first["output_ids"]
    assert not [key for key in plain["meta_info"] if "unmask" in key or "logprob" in key]


def test_samples_differ_and_a_seed_repeats(server, model):
    request = denoised([7], 10, {"temperature": 1, "n": 8}, remasking_strategy="sequential")
    replies = server.generate(**request)
    for reply in replies:
        check_denoised(model, request, reply)
    assert len(replies) == 8 and len({tuple(reply["output_ids"]) for reply in replies}) > 4
    seeded = [denoised(PROMPT, 10, {"temperature": 3, "sampling_seed": seed}) for seed in (1, 2)]
    alone = [trace(server.generate(**each)) for each in seeded]
    assert alone[0] != alone[1]
    assert [trace(reply) for reply in server.together([*seeded, request])[:2]] == alone


@pytest.mark.parametrize("filters", [{"top_k": 4}, {"top_k": 30, "top_p": 0.7}])
def test_draws_follow_the_filtered_distribution(server, model, filters):
    prompt, heat, count = [5, 6, 7], 6, 400
    row = block_logprobs(model, [*prompt, SDAR_MASK], heat)[3]
    kept = np.argsort(-row)[: filters["top_k"]]
    shares = softmax(row[kept])
    kept = kept[shares.cumsum() - shares < filters.get("top_p", 1)]
    sampling = {"max_new_tokens": 1, "temperature": heat, "ignore_eos": True} | filters
    replies = server.post(
        "/generate",
        input_ids=[prompt] * count,
        sampling_params=[sampling | {"sampling_seed": seed} for seed in range(count)],
    )
    drawn = Counter(reply["output_ids"][0] for reply in replies)
    observed = [drawn[token] for token in kept]
    assert len(kept) > 2 and sum(observed) >= count * (0.9 if GPU else 1)  # bf16 moves the cut
    assert chisquare(observed, sum(observed) * softmax(row[kept])).pvalue > 1e-3


@pytest.mark.each_release
def test_stops_cut_tokens_steps_and_logprobs_alike(server):
    whole = server.generate(**denoised(PROMPT, 12))
    output, steps = trace(whole)
    for stop in set(output[:8]):
        sampling = {"stop_token_ids": [stop], "ignore_eos": False}
        reply, length = server.generate(**denoised(PROMPT, 12, sampling)), output.index(stop) + 1
        assert trace(reply) == (output[:length], steps[:length])
        assert arrays_of(reply, "output")["token_ids"] == output[:length]
    reply = server.generate(**denoised(PROMPT, 12, {"stop": whole["text"][4:7]}))
    assert whole["text"].startswith(reply["text"]) and len(reply["text"]) <= 4
    length = len(arrays_of(reply, "output")["logprobs"])
    assert length < 12 and trace(reply) == (output[:length], steps[:length])
    assert trace(server.generate(**denoised(PROMPT, 0))) == ([], [])


@pytest.mark.each_release
def test_a_stream_is_cumulative(server, model):
    request = denoised(PROMPT, 11)
    events = server.stream(**request)
    check_denoised(model, request, events[-1])
    assert len(events) > 2
    for event in events:
        assert trace(event) == tuple(part[: len(event["output_ids"])] for part in trace(events[-1]))


def test_the_chat_route(server):
    chat = {"model": "sdar", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    keys = {"remasking_strategy": "sequential", "return_unmask_steps": True, "logprobs": True}
    [choice] = server.post("/v1/chat/completions", **chat, **keys, return_meta_info=True)["choices"]
    assert choice["meta_info"]["first_unmask_steps"] == list(range(1, 9))
    assert len(choice["logprobs"]["content"]) == 8


@pytest.mark.each_release
def test_long_requests_take_turns_in_the_pool(server):
    requests = [denoised(random_ids(100, seed, 1000), 20, denoising_steps=1) for seed in range(4)]
    assert [len(reply["output_ids"]) for reply in server.together(requests)] == [20] * 4
    reply = server.generate(**denoised(random_ids(210, 0, 1000), 29, denoising_steps=1))
    assert len(reply["output_ids"]) == 22


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"custom": {"block_length": 8}}, "this server's is 4"),
        ({"custom": {"denoising_steps": 5}}, "denoising_steps must be from 1 to"),
        ({"custom": {"remasking_strategy": "random"}}, "remasking_strategy"),
        ({"custom": {"guidance_scale": 2}}, "guidance_scale"),
        ({"custom": {"thinking_token_budget": 2}}, "thinking_token_budget"),
        ({"logprob_start_len": 0}, "prompt scoring"),
        ({"top_logprobs_num": 2}, "top_logprobs_num"),
        ({"sampling": {"frequency_penalty": 1}}, "frequency_penalty"),
        ({"sampling": {"regex": "a"}}, "regex"),
        ({"sampling": {"temperature": 1, "min_p": 0.1}}, "min_p"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(server, change, words):
    assert words in server.refusal("/generate", **generation(PROMPT, 4, **change))
    assert len(server.generate(PROMPT, new=2)["output_ids"]) == 2


@pytest.mark.parametrize("key", sorted(DIFFUSION_KEYS))
def test_no_value_of_a_key_kills_the_server(server, key):
    keys = {"remasking_strategy": "entropy_bounded"}
    eight_at_a_time(lambda value: check_generate(server, keys | {key: value}), VALUES)


def test_the_plot_colours_tokens_by_step(server, tmp_path):
    path = tmp_path / "steps.png"
    run_program("scripts/plot_unmasking.py", f"Hi {path} --url {server.url} --tokens 10")
    pixels = image.imread(path)
    for shade in 0.0, 1.0:  # a cell is far larger than the colour's line in the legend
        assert (abs(pixels - colormaps["viridis"](shade)).max(2) < 0.005).sum() > 1000


def test_scoring_is_refused(server):
    assert "prompt scoring" in server.refusal("/v1/logprobs", items=[{"continuation": [5, 6]}])


@pytest.mark.skipif(GPU, reason="bfloat16 parts the two at near ties")
def test_the_dynamic_strategy_equals_low_confidence(server, sdar, model):
    prompts = [random_ids(length, length, 1000) for length in range(1, 9)]
    keys = {"dynamic_threshold": 0.95}
    ours = server.generate(prompts, new=14, custom=keys, return_logprob=False)
    with serve(sdar[0], "--dllm-algorithm LowConfidence") as stock:
        theirs = stock.generate(prompts, new=14, return_logprob=False)
        request = generation(PROMPT, 4, custom=keys, return_logprob=False)
        assert "needs --dllm-algorithm Remasking" in stock.refusal("/generate", **request)
    expected = [greedy(model, prompt, 14, keys)[0] for prompt in prompts]
    assert [r["output_ids"] for r in ours] == [r["output_ids"] for r in theirs] == expected


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_graphs_change_no_token_and_no_step(sdar):
    requests = [each for each in mixed_blocks(SDAR_MASK) if not each["sampling"]]
    traces = {}
    for graphs in "full", "disabled":
        flags = f"--dllm-algorithm Remasking --cuda-graph-backend-decode {graphs}"
        with serve(sdar[0], flags) as server:
            traces[graphs] = list(map(trace, server.together(requests)))
            assert ("cuda graph: True" in server.log()) == (graphs == "full")
    assert traces["full"] == traces["disabled"]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_cache_of_fp8(sdar, model):
    """A stored block's keys are rounded to three bits, so the first tokens are checked loosely."""
    prompts = [random_ids(11, seed, 1000) for seed in range(32)]
    with serve(sdar[0], "--dllm-algorithm Remasking --kv-cache-dtype fp8_e4m3") as server:
        replies = server.generate(prompts, new=1)
    best = [block_logprobs(model, [*prompt, SDAR_MASK])[3].argmax() for prompt in prompts]
    assert np.mean(np.equal([reply["output_ids"][0] for reply in replies], best)) > 0.6


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ranks_longer_blocks_and_an_incremental_stream(sdar, model, tmp_path):
    flags = "--dllm-algorithm Remasking --tp-size 2 --no-dllm-fdfo --incremental-streaming-output"
    with serve(sdar[0], f"{flags} {block_flag(tmp_path, 16)}", DENOISING) as server:
        check_long_blocks(server, model._replace(block=16))
        request = denoised(PROMPT, 40, denoising_steps=3)
        parts = [trace(event) for event in server.stream(**request)]
        whole = trace(server.generate(**request))
    assert len(parts) > 2 and all(len(tokens) == len(steps) for tokens, steps in parts)
    assert (
        tuple([item for part in half for item in part] for half in zip(*parts, strict=True))
        == whole
    )
