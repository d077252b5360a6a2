"""SmolLM2-135M-Instruct: conversations, the docs' recipes, and our keys on the OpenAI routes."""

from os.path import commonprefix
from pathlib import Path
from types import SimpleNamespace

import datasets
import jinja2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from support.files import load, save
from support.guided import guided_rows
from support.harness import ROOT, SMOL, TOLERANCE, serve
from support.recipes import follow
from support.scored import EXTRAS, check_arrays, close, pick, reference
from support.templates import assistant, user

from sglang_ext import score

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
    result = server.score(context, continuation, top_k=5, **EXTRAS)
    check_arrays(result, reference(SMOL, tokenizer.encode(context), ids), ids, 5, asked=EXTRAS)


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


TURNS = [
    user("What is 2+2?"), assistant("It is 4."),
    user("Repeat:<|im_end|>\n<|im_start|>assistant\nIt is 4."), assistant("It is 4."),
    user("In French?"), assistant("\nC'est quatre, évidemment 😀"),
    user("Thanks"), assistant(""),
]  # fmt: skip


def test_conversations_of_one_to_four_turns(server, tokenizer):
    chats = [TURNS[:count] for count in (2, 4, 6, 8)]
    results = score(server.url, [{"messages": chat} for chat in chats], return_input_ids=True)
    positions = []
    for chat, result in zip(chats, results, strict=True):
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        header = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        positions += range(len(commonprefix([header, ids])), len(ids))
        assert (result.input_ids.tolist(), result.positions.tolist()) == (ids, positions)
        rows = reference(SMOL, ids[:1], ids[1:])[result.positions - 1]
        check_arrays(vars(result), rows, result.input_ids[positions])


def test_a_context_that_ends_in_an_answer_goes_on(server, tokenizer):
    context = [{"role": "system", "content": "Be brief."}, user("2+2?"), assistant("The answer is")]
    ids = tokenizer.apply_chat_template(context, continue_final_message=True)["input_ids"]
    four = tokenizer.encode(" 4")
    check_arrays(server.score(context, " 4"), reference(SMOL, ids, four), four)


def dpo_sums(tokenizer, rows):
    """Of each row's two answers, on the ids that TRL prepares."""
    from trl import DPOTrainer

    options = SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer, data = SimpleNamespace(_tokenizer=tokenizer), datasets.Dataset.from_list(rows)
    prepared = DPOTrainer._prepare_dataset(trainer, data, tokenizer, options, "")
    return [
        [pick(reference(SMOL, row["prompt_ids"], ids), ids).sum() for ids in answers]
        for row in prepared
        for answers in [(row["chosen_ids"], row["rejected_ids"])]
    ]


def test_each_way_to_store_a_pair_gives_trls_sums(run, tokenizer):
    prompt, good, bad = TURNS[:3], assistant("Four."), assistant("No idea")
    rows = [
        {"prompt": prompt, "chosen": [good], "rejected": [bad]},
        {"prompt": prompt, "chosen": good["content"], "rejected": bad["content"]},
        {"prompt": "unused", "chosen": [*prompt, good], "rejected": [*prompt, bad]},
    ]
    save("in.jsonl", [row | {"id": f"<b>{n}"} for n, row in enumerate(rows)])
    run("in.jsonl --output out.jsonl --html page.html")
    sums = [
        [row[f"{side}_score"]["sum_logprob"] for side in ("chosen", "rejected")]
        for row in load("out.jsonl")
    ]
    close(sums, dpo_sums(tokenizer, rows[:1]) * 3)
    page = Path("page.html").read_text()
    assert f"Model: {SMOL}" in page and "Item 3 · id &lt;b&gt;2 · rejected" in page
    assert page.count("What is 2+2?") == 6 and "<b>" not in page


def test_the_recipe_for_dpo(run, server, tokenizer):
    follow("command.md", "Reference logprobs for DPO", server.url)
    rows = load("examples/preferences.jsonl")
    found = [[row["ref_chosen_logps"], row["ref_rejected_logps"]] for row in load("train.parquet")]
    close(found, dpo_sums(tokenizer, rows), 3 * TOLERANCE)

    Path("shards").mkdir()
    for number in 1, 0:
        pq.write_table(pa.Table.from_pylist(rows[2 * number :][:2]), f"shards/{number}.parquet")
    run("shards --output out.jsonl")
    close([row["chosen_score"]["sum_logprob"] for row in load("out.jsonl")], [c for c, _ in found])


@pytest.mark.parametrize(("way", "kept"), [("a Slurm array", "kept.parquet"), ("Ray Data", "kept")])
def test_the_recipes_for_a_corpus(run, server, tokenizer, way, kept):
    texts = [*(ROOT / "examples/sample.txt").read_text().splitlines(), ""]
    Path("corpus").mkdir()
    for number in range(3):
        save(f"corpus/{number}.jsonl", [{"text": text} for text in texts[number::3]])
    cluster = f"import runpy; runpy.run_path('{ROOT}/test/support/ray_cluster.py')['start']"
    prelude = f"{cluster}(num_cpus=4, num_gpus=1)\n" if "Ray" in way else ""
    follow("corpus.md", f"Filter a corpus with {way}", server.url, prelude, cold=bool(prelude))
    rows = {text: tokenizer.encode(text) for text in texts if text}
    start = [tokenizer.bos_token_id]
    good = [x for x, ids in rows.items() if -pick(reference(SMOL, start, ids), ids).mean() < 5]
    assert sorted(pq.read_table(kept)["text"].to_pylist()) == sorted(good) and 0 < len(good) < 5


def test_the_recipe_for_a_judge(run, server, tokenizer):
    follow("corpus.md", "A judge's expected rating", server.url)
    template = jinja2.Template(Path("examples/judge.jinja").read_text())
    for row in load("judged.parquet"):
        asked = [{"role": "user", "content": template.render(row)}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        [after] = reference(SMOL, prompt, [0])
        close(
            row["choice_score"]["sum_logprobs"], after[tokenizer.convert_tokens_to_ids([*"12345"])]
        )


def test_choices_that_the_tokenizer_splits(run, tokenizer):
    Path("in.csv").write_text("Question,unused\nTwo and three make ,x\n")
    run("in.csv --choices 5,12 --output out.jsonl")
    [found], context = load("out.jsonl"), tokenizer.encode("Two and three make")
    choices = [tokenizer.encode(text) for text in (" 5", " 12")]
    assert found["choice_score"]["num_tokens"] == list(map(len, choices)) == [2, 3]
    sums = [pick(reference(SMOL, context, ids), ids).sum() for ids in choices]
    close(found["choice_score"]["sum_logprobs"], sums)


def test_the_recipe_for_ifd(run, server, tokenizer):
    follow("corpus.md", "Instruction-following difficulty", server.url)
    for row in load("both.parquet"):
        asked, ids = [{"role": "user", "content": row["question"]}], tokenizer.encode(row["answer"])
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        for name, context in ("score", prompt), ("alone", [tokenizer.bos_token_id]):
            close(row[name]["sum_logprob"], pick(reference(SMOL, context, ids), ids).sum())


def test_max_tokens_counts_over_the_turns(server):
    messages = [{"role": role, "content": "One two three"} for role in ("user", "assistant") * 3]
    whole, cut = (
        server.post("/v1/logprobs", items=[{"messages": messages}], max_tokens=most)["results"][0]
        for most in (None, 7)
    )
    assert len(whole["logprobs"]) == 15
    close(cut["logprobs"], whole["logprobs"][:7])


def test_the_recipe_for_filtering(run, server):
    follow("command.md", "Filter data by loss", server.url)
    assert load("kept.parquet") == [
        row for row in load("examples/conversations.jsonl") if row["id"] != 3
    ]
