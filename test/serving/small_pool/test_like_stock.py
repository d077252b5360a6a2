"""Generated requests without our keys get stock SGLang's replies, on each of its routes.

`docs/compatibility.md` lists the differences. The values here stay clear of them, apart from the
offsets, which `comparable` drops.
"""

import json
import random

import pytest
from support.harness import BEFORE_1_0

pytestmark = pytest.mark.each_release
COUNT = 240
MESSAGES = [
    [{"role": "user", "content": "Hi"}],
    [{"role": r, "content": "a <think> é"} for r in ("user", "assistant", "user")],
]
# Whatever is drawn, one token is left to take.
CHOICE = [{"temperature": 0}, {"temperature": 0.5, "top_p": 1e-6}]
SAMPLING = {
    "stop": ["a", ["e", "Q"]], "stop_token_ids": [[7]], "ignore_eos": [True], "n": [2],
    "logit_bias": [{"12": 4}], "regex": ["[a-c]{3}"], "skip_special_tokens": [False],
    "no_stop_trim": [True], "min_p": [0.1, 7],
    "custom_params": [{"bad_words": [[1, 2], [3]]}, {"a": {"b": None}}, {}],
}  # fmt: skip
# For each route: the fields that it always has, and those that it may have.
ROUTES = {
    "/generate": (
        {"return_logprob": [True, True, False]},
        {
            "top_logprobs_num": [1, 3], "logprob_start_len": [-1, 0, 1, 99], "stream": [True],
            "token_ids_logprob": [[1, 5], [5, 5, 9]], "return_text_in_logprobs": [True],
            "return_flat_raw_top_logprobs": [True], "return_flat_raw_output_top_logprobs": [True],
            "return_prompt_token_ids": [True], "cache_salt": ["salt"], "require_reasoning": [True],
        },
    ),
    "/v1/completions": (
        {"prompt": ["one two", ["a b", "c"], [5, 6, 7], ""], "max_tokens": [1, 5, -1]},
        SAMPLING | {"logprobs": [1, 3], "echo": [True], "stream": [True]},
    ),
    "/v1/chat/completions": (
        {"messages": [*MESSAGES, []], "max_tokens": [1, 5]},
        SAMPLING | {
            "logprobs": [True], "top_logprobs": [0, 2], "stream": [True],
            "separate_reasoning": [False], "chat_template_kwargs": [{"enable_thinking": False}],
        },
    ),
    "/v1/responses": (
        {"input": ["Hi", *MESSAGES], "max_output_tokens": [6]},
        {"stream": [True], "instructions": ["Be brief"], "store": [False], "stop": ["e"]},
    ),
    "/v1/messages": (
        {"messages": MESSAGES, "max_tokens": [1, 5, 0]},
        {"stream": [True], "system": ["Be brief"], "thinking": [{"type": "disabled"}]},
    ),
    "/v1/score": (
        {"query": ["Is it?"], "items": [[" Yes", " No"]], "label_token_ids": [[13, 11], [5000]]},
        {"apply_softmax": [True], "item_first": [True]},
    ),
}  # fmt: skip
PROMPTS = [
    {"text": "one two"},
    {"input_ids": [5, 6, 7]},
    {"input_ids": [[5, 6, 7], [*range(9, 49)]]},
]
UNREAD = [
    ("/generate", {"text": "a", "logprob_start_len": -5, "top_logprobs_num": -1}),
    ("/v1/chat/completions", {"messages": MESSAGES[0], "top_logprobs": -1, "max_tokens": 2}),
]
ROWS = {
    "input_ids": [5, 6, 7, 8], "return_logprob": True, "logprob_start_len": 0,
    "token_ids_logprob_rows": [[1, 9], [], [4]],
    "sampling_params": CHOICE[0] | {"max_new_tokens": 0},
}  # fmt: skip
VARYING = "id", "created", "_at", "time", "_ts", "latency", "cached", "cache_read", "input_tokens"


def calls(model):
    draw = random.Random(0)

    def some(fields, share):
        return {
            name: draw.choice(values) for name, values in fields.items() if draw.random() < share
        }

    for route, body in UNREAD:
        yield route, body | {"temperature": 0, "sampling_params": CHOICE[0] | {"max_new_tokens": 2}}
    if not BEFORE_1_0:
        yield "/generate", ROWS
        yield "/generate", ROWS | {"return_text_in_logprobs": True, "top_logprobs_num": 2}
    for route in draw.choices(list(ROUTES), [6, 3, 3, 1, 1, 1], k=COUNT):
        body = some(ROUTES[route][0], 1) | some(ROUTES[route][1], 0.25)
        if route == "/generate":
            sampling = some(SAMPLING, 0.15) | draw.choice(CHOICE)
            body["sampling_params"] = sampling | {"max_new_tokens": draw.choice([0, 1, 5])}
            yield route, body | draw.choice(PROMPTS)
        else:
            yield (
                route,
                body | draw.choice(CHOICE) | {"model": model},
            )


def comparable(value):
    """Less what differs from run to run, and OpenAI's offsets, which stock leaves at -1."""
    if isinstance(value, list):
        return list(map(comparable, value))
    if not isinstance(value, dict):
        return value
    dropped = *VARYING, "text_offset", "num_retractions", "cached_tokens", "cached_tokens_details"
    return {key: comparable(part) for key, part in value.items() if not key.endswith(dropped)}


def streamed(route, text):
    """Streams are cut into chunks by chance, so join each choice's."""
    lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    events, joined = list(map(json.loads, lines)), {}
    if route in ("/generate", "/v1/responses"):  # the last event has it all
        last = {str(event.get("index")): event for event in events}
        return {index: event | {"sequence_number": 0} for index, event in last.items()}

    def add(path, value):
        if isinstance(value, dict) and path[-1:] != ["usage"]:
            for key, part in comparable(value).items():
                add([*path, key], part)
        elif isinstance(value, list) or path[-1] in (
            "text",
            "content",
            "reasoning_content",
            "thinking",
        ):
            joined[str(path)] = joined.get(str(path), []) + list(value or ())
        elif value is not None:
            joined[str(path)] = value

    for event in events:
        for part in event.get("choices", [event]):
            add([part.get("index")], part)
    return joined


def replies(server, model):
    for route, body in calls(model):
        response = server.http.post(route, json=body)
        if not response.is_success:
            yield response.status_code
        else:
            yield comparable(
                streamed(route, response.text) if body.get("stream") else response.json()
            )


def test_generated_requests_get_stocks_replies(server, stock, tiny):
    expected = list(replies(stock, tiny))
    near = json.loads(json.dumps(expected), parse_float=lambda x: pytest.approx(float(x), abs=1e-3))
    for call, theirs, ours in zip(calls(tiny), near, replies(server, tiny), strict=True):
        assert ours == theirs, call
    assert COUNT // 2 < sum(not isinstance(reply, int) for reply in expected) < COUNT
