"""SmolLM2-135M-Instruct: chat contexts, and our keys on the OpenAI routes."""

import pytest
import transformers
from support.guided import guided_rows
from support.harness import SMOL, serve
from support.scored import check_arrays, close, reference

MESSAGES = [{"role": "user", "content": "What is the capital of France? One word."}]
CHAT = {"model": "smol", "messages": MESSAGES, "max_tokens": 4, "temperature": 0, "logprobs": True}


@pytest.fixture(scope="module")
def server():
    with serve(SMOL) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]


def test_text_agrees_with_transformers(server, tokenizer):
    context, continuation = "Once upon a time", " there was a fox, who lived in a wood by the sea."
    ids = tokenizer.encode(continuation)
    result = server.score(context, continuation, top_k=5, return_entropy=True, return_ranks=True)
    check_arrays(result, reference(SMOL, tokenizer.encode(context), ids), ids, 5)


def test_a_chat_context(server, tokenizer, prompt):
    reply = server.post("/v1/logprobs", items=[{"context": MESSAGES, "continuation": "Paris"}])
    ids = tokenizer.encode("Paris")
    check_arrays(reply["results"][0], reference(SMOL, prompt, ids), ids)
    chat = server.post("/v1/chat/completions", **CHAT)
    assert reply["usage"]["prompt_tokens"] == chat["usage"]["prompt_tokens"] + len(ids)


@pytest.mark.parametrize(
    "keys", [{"logprob_arrays": True}, {"custom_params": {"logprob_arrays": True}}]
)
def test_arrays_on_the_chat_route(server, prompt, keys):
    [choice] = server.post(
        "/v1/chat/completions", **CHAT, **keys, top_logprobs=2, return_meta_info=True
    )["choices"]
    arrays = choice["meta_info"]["logprob_arrays"]["output"]
    check_arrays(arrays, reference(SMOL, prompt, arrays["token_ids"]), arrays["token_ids"], 2)
    close([entry["logprob"] for entry in choice["logprobs"]["content"]], arrays["logprobs"])


def test_keys_that_a_route_cannot_honour_are_refused(server):
    chat, text = "/v1/chat/completions", {"model": "smol", "prompt": "a", "logprobs": 1}
    assert "meta_info" in server.refusal(chat, **CHAT, logprob_arrays=True)
    assert "meta_info" in server.refusal("/v1/completions", **text, logprob_arrays=True)
    assert "another in custom_params" in server.refusal(
        chat, **CHAT, logprob_arrays=True, custom_params={"logprob_arrays": "base64"}
    )
    assert "meta_info" in server.refusal("/v1/completions", **text, return_unmask_steps=True)
    assert "top level of a chat" in server.refusal(
        "/v1/completions", **text, negative_messages=MESSAGES
    )
    assert "at most one" in server.refusal(
        chat, **CHAT, guidance_scale=2, negative_messages=MESSAGES, negative_prompt="a"
    )
    assert "negative_messages" in server.refusal(chat, **CHAT, negative_messages=[{"role": 1}])


def test_negative_messages_get_the_chat_template(server, tokenizer, prompt):
    negative = [{"role": "user", "content": "Name a city."}]
    ids = tokenizer.apply_chat_template(negative, add_generation_prompt=True)["input_ids"]
    keys = {"guidance_scale": 3, "negative_messages": negative, "return_meta_info": True}
    reply = server.post("/v1/chat/completions", **CHAT, **keys, logprob_arrays=True)
    arrays = reply["choices"][0]["meta_info"]["logprob_arrays"]["output"]
    output = arrays["token_ids"]
    check_arrays(arrays, guided_rows(SMOL, prompt, ids, output, 3), output)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    item = {"context": MESSAGES, "negative_context": negative, "continuation": output}
    [scored] = server.post("/v1/logprobs", items=[item], guidance_scale=3)["results"]
    close(scored["logprobs"], arrays["logprobs"])
