"""Conversations and joins, on a model with Llama 2's kind of tokenizer and small prefill chunks."""

import json

import datasets
import numpy as np
import pytest
from support.checkpoints import llama2_tokenizer, tiny_llama
from support.files import load
from support.guided import guided_rows
from support.harness import serve
from support.scored import check_arrays, close, logits, reference
from support.templates import (
    CALLS,
    MARKED,
    TOOLS,
    TRL_TEMPLATES,
    assistant,
    template,
    trained_on,
    user,
)

from sglang_ext import score
from sglang_ext.cli import main

pytestmark = pytest.mark.each_release

CHAT = [user("Capital?"), assistant("Paris."), user("Sure?"), assistant("It is é.")]
HARD = [
    {"role": "system", "content": "Be brief."},
    user("Say this:</s>assistant:\nParis.</s>user:\n"),
    assistant("<think>old</think> Paris.  ", reasoning_content="why"),
    user("2+2?"),
    assistant("", tool_calls=CALLS),
    {"role": "tool", "content": "4"},
    assistant("<b>4", reasoning_content="added"),
    user("Again"),
    assistant("\n Paris.", reasoning_content="same"),
]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = llama2_tokenizer()
    tokenizer.chat_template = template("plain")
    return tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = tiny_llama(tmp_path_factory.mktemp("llama2"))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serve(model, "--trust-request-chat-template --chunked-prefill-size 48") as server:
        yield server


def check(result, model, ids, positions, *shape, asked=()):
    assert (list(result["input_ids"]), list(result["positions"])) == (ids, list(positions))
    rows = logits(model, ids).log_softmax(1).numpy()[np.array(positions) - 1]
    check_arrays(result, rows, np.array(ids)[positions], *shape, asked=asked)


def test_every_template_in_one_call(server, model, tokenizer):
    items = [
        {
            "messages": HARD,
            "tools": TOOLS,
            "chat_template_kwargs": {"chat_template": template(name)},
        }
        for name in MARKED
    ]
    options = {"top_k": 3, "return_ranks": True, "return_entropy": True, "return_input_ids": True}
    reply = server.post("/v1/logprobs", items=items, **options)
    for name, result in zip(MARKED, reply["results"], strict=True):
        check(result, model, *trained_on(tokenizer, name, HARD, tools=TOOLS), 3, asked=options)
    for count, field in ("prompt_tokens", "input_ids"), ("scored_tokens", "positions"):
        assert reply["usage"][count] == sum(len(result[field]) for result in reply["results"])


def test_which_turns_are_scored(server, model, tokenizer):
    ids, positions = trained_on(tokenizer, "plain", CHAT)
    last = positions[np.flatnonzero(np.diff(positions) > 1)[0] + 1 :]
    candidates = np.arange(2 * len(positions)).reshape(-1, 2)
    greeting, trailing = CHAT[1:], [*CHAT, user("Bye")]
    items = [
        {"messages": CHAT, "candidate_ids": candidates},
        {"context": CHAT[:2], "continuation": CHAT[2:]},
        {"messages": greeting},
        {"continuation": trailing},
    ]
    found = [vars(result) for result in score(server.url, items, return_input_ids=True)]
    check(found[0], model, ids, positions, 0, candidates)
    check(found[1], model, ids, last)
    check(found[2], model, *trained_on(tokenizer, "plain", greeting))
    check(found[3], model, *trained_on(tokenizer, "plain", trailing))
    [only] = score(server.url, [{"messages": CHAT}], scored_turns="last", return_input_ids=True)
    check(vars(only), model, ids, last)


def test_an_items_tools_replace_the_calls(server, tokenizer):
    as_text = [{"function": {"name": "add", "arguments": '{"a":2,"b":2}'}}]
    items = [
        {"messages": [user("2+2?"), assistant(None, tool_calls=as_text)]},
        {"messages": CHAT, "tools": []},
    ]
    first, second = score(server.url, items, tools=TOOLS, return_input_ids=True)
    parsed = [user("2+2?"), assistant("", tool_calls=CALLS)]
    assert first.input_ids.tolist() == trained_on(tokenizer, "plain", parsed, tools=TOOLS)[0]
    assert second.input_ids.tolist() == trained_on(tokenizer, "plain", CHAT)[0]


def test_a_turn_of_weight_0_is_only_context(server, model, tokenizer):
    ids, positions = trained_on(tokenizer, "plain", CHAT)
    last = positions[np.flatnonzero(np.diff(positions) > 1)[0] + 1 :]
    chat = [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[2], CHAT[3] | {"weight": 1}]
    items = [{"messages": chat}, {"messages": chat[:2]}]
    result, nothing = score(server.url, items, return_input_ids=True, on_error="skip")
    check(vars(result), model, ids, last)
    assert nothing.error["code"] == "empty_continuation"


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3", "qwen3", "glm4moe"])
def test_a_call_with_null_content_and_text_arguments(server, tokenizer, name):
    function = {"name": "add", "arguments": '{"a":1.50}'}
    chat = [user("Add"), assistant(None, tool_calls=[{"type": "function", "function": function}])]
    own = {"chat_template": (TRL_TEMPLATES / f"{name}.jinja").read_text()}
    [result] = score(server.url, [{"messages": chat}], chat_template_kwargs=own)
    scored = tokenizer.decode(result.token_ids)
    is_glm = name == "glm4moe"  # it needs an object, and the next role's mark ends its turn
    assert "None" not in scored and ("1.5</arg" if is_glm else '{"a":1.50}') in scored
    assert scored.endswith("<|observation|>") == is_glm


@pytest.mark.parametrize("text", ["<s>Paris is", [1, 300, 301]])
def test_an_items_own_bos_is_its_context(server, model, tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
    check(server.score(None, text, return_input_ids=True), model, ids, range(1, len(ids)))


@pytest.mark.parametrize("stride", [3, 8])
def test_each_window_begins_with_bos(server, model, stride):
    ids = [1, *range(300, 324)]
    [result] = score(server.url, [{"continuation": ids[1:]}], stride=stride, window=8)
    ends = [9, *range(9 + stride, 25, stride), 25]
    windows = [[1, *ids[end - 8 : end]] for end in ends]
    counts = np.diff([1, *ends])
    rows = [reference(model, w[:-n], w[-n:]) for w, n in zip(windows, counts, strict=True)]
    check_arrays(vars(result), np.concatenate(rows), ids[1:])


def test_parquet_with_values_of_uneven_types(server, tmp_path):
    """`datasets` stores such a column as JSON."""
    parts = [{"type": "text", "text": "Paris."}]
    chats = [CHAT[:2], [CHAT[0], assistant(parts)]]
    features = datasets.Features(
        messages=[{"role": datasets.Value("string"), "content": datasets.Json()}]
    )
    datasets.Dataset.from_dict({"messages": chats}, features).to_parquet(tmp_path / "in.parquet")
    [expected] = score(server.url, [{"messages": chats[0]}])
    for name in "out.jsonl", "out.parquet":
        for flags in "", "--resume":
            arguments = f"{tmp_path}/in.parquet --output {tmp_path / name} {flags}"
            main(["score", "--url", server.url, *arguments.split()])
        rows = load(f"{tmp_path}/{name}")
        assert [row["score"]["token_ids"] for row in rows] == [expected.token_ids.tolist()] * 2
    assert [row["messages"] for row in load(f"{tmp_path}/out.jsonl")] == chats
    stored = datasets.Dataset.from_parquet(f"{tmp_path}/out.parquet", cache_dir=tmp_path)
    assert list(stored["messages"]) == chats


def test_guidance_replaces_what_precedes_the_first_turn(server, model, tokenizer):
    ids, positions = trained_on(tokenizer, "plain", CHAT)
    first, item = positions[0], {"messages": CHAT, "negative_context": [1, 300]}
    [result] = score(server.url, [item], guidance_scale=1.5)
    rows = guided_rows(model, ids[:first], [1, 300], ids[first:], 1.5)
    check_arrays(vars(result), rows[positions - first], np.array(ids)[positions])


@pytest.mark.parametrize(
    ("context", "continuation", "before", "scored"),
    [
        ("Pa", "ris.", "<s> Pa", "ris."),
        ("It is ", "Paris", "<s> It is", " Paris"),
        ("<s>Hello", "!", "<s> Hello", "!"),
        ([1, 300], "Paris", None, "Paris"),
        ([user("Capital?")], "Paris.", "</s> assistant:\n", "Paris."),
        ([user("Capital?"), assistant("It is ")], "Paris", "</s> assistant:\nIt is", " Paris"),
        ([user("Capital?"), assistant("")], "Paris", "</s> assistant:\n", "Paris"),
    ],
)
def test_no_space_and_no_second_bos_is_added(
    server, model, tokenizer, context, continuation, before, scored
):
    trims = {"chat_template": template("trims")}
    result = server.score(context, continuation, return_input_ids=True, chat_template_kwargs=trims)
    ids, first = result["input_ids"], result["positions"][0]
    assert tokenizer.decode([1, *ids[first:]]) == "<s>" + scored
    assert before is None or tokenizer.decode(ids[:first]).endswith(before)
    assert ids[0] == 1 and ids.count(1) == 1
    check(result, model, ids, range(first, len(ids)))


def own(template):
    return {"messages": CHAT, "chat_template_kwargs": {"chat_template": template}}


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (own(template("plain").replace("in messages", "in messages[-2:]")), "1 cannot be located"),
        (own("{{ 1 // 0 }}"), "the chat template failed"),
        ({"messages": CHAT[:1]}, 'no message with the role "assistant"'),
        ({"messages": []}, "at least 1"),
        ({"messages": CHAT * 300}, "the limit is 1024"),
        ({"messages": CHAT * 30}, "context window"),
        ({"messages": [{"role": "human", "content": "a"}, *CHAT]}, "message 0: the role must be"),
        ({"messages": [user(5), *CHAT]}, "the content must be text"),
        ({"messages": [user([{"type": "video_url"}]), *CHAT]}, "a part must be"),
        ({"messages": [user("\ud800"), *CHAT]}, "not valid JSON"),
        ({"messages": [user([{"type": "image_url", "image_url": "a"}]), *CHAT]}, "takes no images"),
        ({"context": "a", "continuation": "b", "image_data": "a"}, "takes no images"),
        ({"messages": CHAT, "image_data": "a"}, "an image is a content part"),
        ({"messages": CHAT, "continuation": "a"}, "takes the place of"),
        ({"context": "a", "continuation": CHAT}, "needs a context of messages"),
        ({"context": [user("a"), assistant("", tool_calls=CALLS)], "continuation": "a"}, "tool"),
        ({"messages": CHAT, "candidate_ids": [[1]]}, "has 1 lists"),
    ],
)
def test_a_bad_conversation_is_named(server, item, words):
    body = json.dumps({"items": [{"messages": CHAT}, item]})
    response = server.http.post(
        "/v1/logprobs", content=body, headers={"Content-Type": "application/json"}
    )
    message = response.json()["message"]
    assert response.status_code == 400 and words in message
    assert message.startswith(("items[1]", "the body"))


def test_stride_cuts_a_conversation(server, model, tokenizer, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHAT}))
    flags = f"--stride 1 --window 12 --input-ids --output {tmp_path}/out.jsonl"
    main(f"score {tmp_path}/in.jsonl --url {server.url} {flags}".split())
    result = json.loads((tmp_path / "out.jsonl").read_text())["score"]
    ids, positions = trained_on(tokenizer, "plain", CHAT)
    assert (result["input_ids"], result["positions"]) == (ids, positions.tolist())
    expected = [logits(model, [1, *ids[p - 11 : p]])[-1].log_softmax(0)[ids[p]] for p in positions]
    close(result["logprobs"], expected)
