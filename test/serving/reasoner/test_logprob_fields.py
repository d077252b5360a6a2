"""OpenAI's logprob fields, under a tokenizer that drops a first space and spells bytes apart."""

import json
from itertools import accumulate

import pytest
from support.scored import close, reference

pytestmark = pytest.mark.each_release


def complete(server, stream=False, **body):
    """The text, and each list of `logprobs`."""
    reply = server.post("/v1/completions", model="tiny", temperature=0, stream=stream, **body)
    replies = map(json.loads, reply.split("data: ")[1:-1]) if stream else [reply]
    choices = [part["choices"][0] for part in replies]
    parts = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    fields = {name: [value for part in parts for value in part[name]] for name in parts[0]}
    return "".join(choice["text"] for choice in choices), fields


def test_a_word_keeps_its_space(server, model, tokenizer):
    spaced, bare = ids = tokenizer.convert_tokens_to_ids(["▁a", "a"])
    bias = {str(spaced): 60, str(bare): 50}
    text, fields = complete(server, prompt=[1, 270], max_tokens=3, logprobs=2, logit_bias=bias)
    assert "".join(fields["tokens"]) == text and " a" in fields["tokens"]
    row = reference(model, [1, 270], [spaced])[0]
    first = fields["top_logprobs"][0]
    assert first.keys() == {" a", "a"}
    close(first[" a"] - first["a"], (row[ids] @ [1, -1]) + 10)


def test_of_two_tokens_with_one_text_the_likelier_is_shown(server, tokenizer):
    bias = dict(
        zip(map(str, tokenizer.convert_tokens_to_ids(["a", "<0x61>"])), (90, 60), strict=True)
    )
    _, fields = complete(server, prompt="b", max_tokens=1, logprobs=2, logit_bias=bias)
    assert fields["top_logprobs"] == [{"a": fields["token_logprobs"][0]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "offsets"),
    [
        ("Paris is a", [0, 0, 5, 8]),  # BOS, " Paris", " is", " a"
        (" b", [0, 0, 1]),  # BOS, two spaces, "b"
        ("bé is", [0, 0, 0, 1, 1, 2]),  # BOS, a space, "b", two bytes, " is"
        ([1, 263 + 62 + 11], [0, 0]),
    ],
)
def test_offsets_count_the_characters_of_the_text(server, tokenizer, prompt, offsets, stream):
    text, fields = complete(server, stream, prompt=prompt, echo=True, logprobs=1, max_tokens=6)
    echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens=True)
    written = fields["tokens"][len(offsets) :]
    assert text == echo + "".join(written) and len(written) == 6
    later = accumulate(map(len, written[:-1]), initial=len(echo))
    assert fields["text_offset"] == [*offsets, *later]


@pytest.mark.parametrize("stream", [False, True])
def test_a_generated_character_of_two_bytes(server, stream):
    text, fields = complete(server, stream, prompt="a", regex="xéy", logprobs=0, max_tokens=9)
    assert text == "xéy" and fields["text_offset"] == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_gives_a_tokens_own_bytes(server, stream):
    body = {"messages": [{"role": "user", "content": "a"}], "regex": "é a", "temperature": 0}
    body |= {
        "logprobs": True,
        "top_logprobs": 1,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    reply = server.post("/v1/chat/completions", **body, stream=stream)
    replies = map(json.loads, reply.split("data: ")[1:-1]) if stream else [reply]
    lists = [part["choices"][0].get("logprobs") or {"content": []} for part in replies]
    *entries, _ = [entry for part in lists for entry in part["content"]]
    assert [entry["bytes"] for entry in entries[:2]] == [[195], [169]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "é a".encode()
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)


def test_a_response_gives_them_too(server):
    schema = {"type": "json_schema", "name": "word", "schema": {"const": "é a"}}
    reply = server.post(
        "/v1/responses", model=server.model_name, input="a", text={"format": schema},
        temperature=0, top_logprobs=2,
        include=["message.output_text.logprobs"], chat_template_kwargs={"enable_thinking": False},
    )  # fmt: skip
    *entries, _ = reply["output"][-1]["content"][0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == '"é a"'.encode()
    assert all(len(entry["top_logprobs"]) == 2 for entry in entries)
