"""Guidance and thinking budgets under a real tokenizer, with SGLang's other sampling features."""

import re

import numpy as np
import pytest
import transformers
from openai import OpenAI
from scipy.special import log_softmax
from support.budgeted import budgeted, check_budgeted
from support.guided import check_guided, generated, guided, guided_rows
from support.harness import BEFORE_1_0, generation
from support.scored import arrays_of, close, pick

PROMPT, NEGATIVE = "The dragon flew over Paris, and", "The weather today"


@pytest.fixture(scope="module")
def ids(encode):
    return encode(PROMPT), encode(NEGATIVE)


def test_a_mixed_batch_equals_transformers(server, model, ids):
    requests = [
        guided(ids[0], negative, scale, 8) for scale in (0.5, 1.5, 3) for negative in (None, ids[1])
    ]
    plain = [guided(ids[0], ids[1], 1, 8), {"input_ids": ids[0], "new": 8}]
    *replies, unscaled, unguided = server.together(requests + plain)
    for request, reply in zip(requests, replies, strict=True):
        check_guided(model, request, reply, exact=True)
    assert unscaled["output_ids"] == unguided["output_ids"] != replies[-1]["output_ids"]


@pytest.mark.parametrize("negative", [NEGATIVE, ""])
def test_a_negative_prompt_as_text_on_the_completions_route(server, model, ids, negative):
    reply = OpenAI(base_url=f"{server.url}/v1", api_key="none").completions.create(
        model="gpt2", prompt=PROMPT, max_tokens=6, temperature=0,
        extra_body={"guidance_scale": 3, "negative_prompt": negative},
    )  # fmt: skip
    expected = generated(model, ids[0], ids[1] if negative else [50256], 3, 6)
    assert reply.choices[0].text == transformers.AutoTokenizer.from_pretrained(model).decode(
        expected
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids[0]), 6)


def test_parallel_samples(server, model, ids):
    request = guided(*ids, 2, 5, sampling={"n": 3, "temperature": 1.5}, top_logprobs_num=2)
    replies = server.generate(**request)
    assert len({tuple(reply["output_ids"]) for reply in replies}) == 3
    for reply in replies:
        check_guided(model, request, reply)


def test_a_stream_with_a_stop_shows_one_sequence(server, model, ids):
    whole = generated(model, *ids, 3, 6)
    sampling = {"stop_token_ids": [whole[4]], "ignore_eos": False}
    request = guided(*ids, 3, 20, sampling=sampling, rid="only")
    events = server.stream(**request)
    assert len(events) > 1 and {event["meta_info"]["id"] for event in events} == {"only"}
    assert events[-1]["output_ids"] == whole[: whole.index(whole[4]) + 1]
    check_guided(model, request, events[-1])
    server.flush()


@pytest.mark.each_release
def test_penalties_follow_the_mix(server, model, ids):
    reply = server.generate(**guided(*ids, 3, 10, sampling={"repetition_penalty": 0.4}))
    output = reply["output_ids"]
    rows = guided_rows(model, *ids, output, 3, normalized=False)
    for n, row in enumerate(rows):
        # Under overlap, the penalties of SGLang 0.5.23 lag by one token.
        seen = ([ids[0][-1], *output] if BEFORE_1_0 else output)[:n]
        row[seen] = np.where(row[seen] < 0, row[seen] * 0.4, row[seen] / 0.4)
    found = arrays_of(reply, "output")["logprobs"]
    close(found, log_softmax(rows, 1).max(1), 5e-3)  # the scale multiplies float32's rounding
    assert abs(found - pick(guided_rows(model, *ids, output, 3), output)).max() > 0.02


def test_a_grammar_follows_the_mix(server, model, ids, encode):
    pattern = " (a|I|we|it)"
    reply = server.generate(**guided(*ids, 3, 6, sampling={"regex": pattern, "ignore_eos": False}))
    assert re.fullmatch(pattern, reply["text"])
    allowed = [encode(text)[0] for text in (" ", " a", " I", " we", " w", " it", " i")]
    row = guided_rows(model, *ids, [0], 3)[:, allowed]
    close(arrays_of(reply, "output")["logprobs"][0], row.max() - np.logaddexp.reduce(row[0]))


def test_guided_scoring_of_texts(server, model, ids, encode):
    item = {"context": PROMPT, "negative_context": NEGATIVE, "continuation": " the people ran"}
    [result] = server.post("/v1/logprobs", items=[item], guidance_scale=0)["results"]
    scored = encode(item["continuation"])
    close(result["logprobs"], pick(guided_rows(model, *ids, scored, 0), scored))


@pytest.mark.parametrize(
    ("keys", "fields", "words"),
    [
        ({"guidance_scale": 101}, {}, "guidance_scale"),
        ({"negative_prompt": "a", "negative_prompt_ids": [1]}, {}, "at most one"),
        ({"negative_prompt_ids": [50257]}, {}, "negative_prompt_ids: token id 50257"),
        ({"negative_prompt_ids": [5] * 1024}, {}, "the negative prompt needs 1024"),
        ({}, {"input_ids": None, "input_embeds": [[0.0] * 128]}, "input_embeds"),
    ],
)
def test_bad_guidance_is_refused_by_name(server, keys, fields, words):
    request = {"input_ids": [1], "new": 2, "custom": {"guidance_scale": 2} | keys} | fields
    assert words in server.refusal("/generate", **generation(**request))


@pytest.mark.parametrize("closing", ["</think>", "</think>Final answer:", "Time is up.</think>"])
def test_markers_of_several_tokens(server, model, encode, closing):
    keys = {"thinking_start": "<think>", "thinking_end": "</think>", "thinking_close": closing}
    request = budgeted(encode("Why?\n<think>"), 4, 14, **keys)
    reply, forced = server.generate(**request), encode(closing)
    markers = {"start": encode("<think>"), "end": encode("</think>"), "close": forced, "exits": []}
    assert check_budgeted(model, request, reply, **markers) == 1
    assert reply["output_ids"][4 : 4 + len(forced)] == forced
