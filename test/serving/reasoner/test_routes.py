"""Budgets and guidance on each route that takes messages, through the providers' own clients."""

import json
from typing import NamedTuple

import pytest
from anthropic import Anthropic
from openai import OpenAI
from support.checkpoints import END_THINK
from support.guided import generated
from support.harness import GPU, generation

pytestmark = pytest.mark.each_release
QUESTION = [{"role": "user", "content": "what is Paris"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Reply(NamedTuple):
    thought: str
    answer: str
    forced: int | None


def chat(server, messages, most, stream, **keys):
    create = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create
    call = {"model": "tiny", "messages": messages, "max_tokens": most, "temperature": 0}
    reply = create(**call, stream=stream, extra_body=keys)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    parts = [choice.delta if stream else choice.message for choice in choices]
    texts = (
        "".join(getattr(p, name) or "" for p in parts) for name in ("reasoning_content", "content")
    )
    return Reply(*texts, getattr(choices[-1], "thinking_forced", None))


def responses(server, messages, most, stream, **keys):
    create = OpenAI(base_url=f"{server.url}/v1", api_key="none").responses.create
    call = {"input": messages, "max_output_tokens": most, "temperature": 0}
    reply = create(model=server.model_name, **call, stream=stream, extra_body=keys)
    reply = list(reply)[-1].response if stream else reply
    thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    return Reply(thought, reply.output_text, getattr(reply, "thinking_forced", None))


def anthropic(server, messages, most, stream, **keys):
    create = Anthropic(base_url=server.url, api_key="none").messages.create
    call = {"model": "tiny", "messages": messages, "max_tokens": most}
    reply = create(**call, stream=stream, extra_body=keys | {"temperature": 0})
    if stream:
        events = list(reply)
        parts = [event.delta for event in events if event.type == "content_block_delta"]
        [reply] = [event for event in events if event.type == "message_delta"]
    else:
        parts = reply.content
    texts = ("".join(getattr(part, name, "") for part in parts) for name in ("thinking", "text"))
    return Reply(*texts, getattr(reply, "thinking_forced", None))


ROUTES = pytest.mark.parametrize("ask", [chat, responses, anthropic])


@pytest.fixture
def thought(model, tokenizer):
    """The text of transformers' first tokens."""

    def thought(messages, count, scale=1, negative=None):
        def ids(messages):
            return messages and tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )

        return tokenizer.decode(
            generated(model, ids(messages), ids(negative), scale, count)
        ).strip()

    return thought


@ROUTES
@pytest.mark.parametrize("stream", [False, True])
def test_a_capped_thought_and_an_answer(server, thought, ask, stream):
    reply = ask(server, QUESTION, 16, stream, thinking_token_budget=6)
    assert reply.answer and reply.forced == 1
    assert GPU or reply.thought.strip() == thought(QUESTION, 6)
    assert ask(server, QUESTION, 8, stream, thinking_token_budget=20)[1:] == ("", 0)
    assert ask(server, QUESTION, 8, stream)[1:] == ("", None)


@ROUTES
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.skipif(GPU, reason="bfloat16 may break a tie otherwise")
def test_guidance(server, thought, ask, stream):
    negative = [{"role": "user", "content": "b"}]
    keys = {"guidance_scale": 9, "negative_messages": negative}
    reply = ask(server, QUESTION, 16, stream, **keys, custom_params={"thinking_token_budget": 8})
    assert reply.thought.strip() == thought(QUESTION, 8, 9, negative) != thought(QUESTION, 8)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_a_bad_key_gets_400(server, route, stream):
    body = {"messages": QUESTION, "input": "a", "max_tokens": 4, "stream": stream}
    body["model"] = server.model_name
    assert "guidance_scale" in server.refusal(f"/v1/{route}", **body, guidance_scale="banana")
    # What only the tokenizer can tell comes as an event, where SGLang has begun the stream.
    keys = {"thinking_token_budget": 1, "thinking_end": [5000]}
    response = server.http.post(f"/v1/{route}", json=body | keys)
    assert "thinking_end: token id 5000" in response.text and (
        stream or response.status_code == 400
    )


def test_no_other_place_drops_a_key(server):
    for misplaced in {"guidance_scale": 2}, {"custom_params": {"guidance_scale": 2}}:
        response = server.http.post("/generate", json=generation([5], 2) | misplaced)
        assert response.status_code == 400 and "belongs in sampling_params" in response.text
    # This one is SGLang's own field there.
    assert server.generate([5], new=1, return_logprob=False, return_entropy=True)["output_ids"]
    ollama = {"model": "tiny", "messages": QUESTION, "stream": False, "options": {"num_predict": 4}}
    keys = {
        "thinking_token_budget": 0,
        "thinking_start": [server.score([5], "t:")["token_ids"][-1]],
    }
    assert (
        server.post("/api/chat", **ollama, **keys)["message"]["content"]
        .lstrip()
        .startswith("</think>")
    )


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_own_budget(server, tokenizer, stream):
    before = len(server.log())
    reply = anthropic(server, QUESTION, 1100, stream, thinking=THINKING)
    capped = chat(server, QUESTION, 1024, False)
    assert reply.answer and reply.forced == 1 and not capped.answer
    assert GPU or reply.thought.strip() == capped.thought.strip()
    assert "not enforced" not in server.log()[before:]


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "what is <think>"}],
        [*QUESTION, {"role": "assistant", "content": "<think>it is a"}, *QUESTION],
    ],
)
@ROUTES
def test_only_the_turn_being_written_counts(server, thought, ask, messages):
    messages = [messages[0] | {"content": messages[0]["content"] + " a b c d"}, *messages[1:]]
    reply = ask(server, messages, 12, False, thinking_token_budget=4)
    assert reply.thought and reply.forced == 1
    assert GPU or reply.thought.strip() == thought(messages, 4)


@pytest.mark.parametrize(("prefill", "free"), [("<think>xy", 2), ("<think>x </think> y", None)])
def test_a_prefill_belongs_to_the_turn(server, prefill, free):
    body = {"messages": [*QUESTION, {"role": "assistant", "content": prefill}], "max_tokens": 6}
    body["temperature"] = 0
    body |= {"continue_final_message": True, "logprobs": True, "return_meta_info": True}
    [choice] = server.post("/v1/chat/completions", **body, thinking_token_budget=4)["choices"]
    tokens = [text.strip() for _, _, text in choice["meta_info"]["output_token_logprobs"]]
    assert (tokens.index("</think>") if "</think>" in tokens else None) == free


def test_a_budget_among_the_templates_arguments(server):
    asked = chat(server, QUESTION, 9, False, chat_template_kwargs={"thinking_token_budget": 3})
    assert asked == chat(server, QUESTION, 9, False, thinking_token_budget=3) and asked.forced == 1


def test_a_schema_with_thinking_off(server):
    schema = {"name": "word", "schema": {"enum": ["yes", "no"]}}
    keys = {"response_format": {"type": "json_schema", "json_schema": schema}}
    keys |= {"chat_template_kwargs": {"enable_thinking": False}, "thinking_token_budget": 2}
    reply = chat(server, QUESTION, 20, False, **keys)
    assert json.loads(reply.answer) in ("yes", "no") and reply.forced == 0


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_count(server, stream):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.completions.create(
        model="tiny", prompt=["a", "<think>"], n=2, max_tokens=5, temperature=0, stream=stream,
        extra_body={"thinking_token_budget": 2},
    )  # fmt: skip
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    counts = {choice.index: choice.thinking_forced for choice in choices if choice.finish_reason}
    assert counts == {0: 0, 1: 0, 2: 1, 3: 1}


def test_a_loop_on_the_chat_route(server):
    keys = {"thinking_loop_repeats": 3, "logit_bias": {"270": 100, str(END_THINK): -100}}
    reply = chat(server, QUESTION, 140, True, **keys)
    assert 64 <= len(reply.thought) <= 128 and reply.answer and reply.forced == 1
