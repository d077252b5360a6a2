"""The lm-evaluation-harness model, beside lm-eval's own `hf`."""

import json

import numpy as np
import pytest
import transformers
from lm_eval import evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from support.harness import GPT2, GPU, TOLERANCE
from support.proxy import proxy
from support.scored import close, load, pick, reference

from sglang_ext.cli import main
from sglang_ext.evaluation.model import SGLangExtLM

# Short, so that contexts are cut and documents take several windows.
WINDOW = 24
PASSAGES = [
    "Mira gave the lamp to Tobias. Nobody else wanted it, so the lamp stayed with Tobias",
    "They flew from Boston to the United States of America",
    "The baker counted the loaves twice, wiped the counter, swept the floor, turned the sign on "
    "the door, put out every light in the shop and then went home",
]
QUESTIONS = [
    {"question": "Cats drink ", "choices": ["milk", "a pile of gravel", "été"], "label": 0},
    {"question": "One, two, three,", "choices": ["teapot", "four"], "label": 1},
    {"question": "", "choices": ["Good morning", "morning Good"], "label": 1},
]
PROMPTS = [
    {"text": "Monday, Tuesday,", "answer": " Wednesday"},
    {"text": "1 2 3 4 5", "answer": " 6"},
    {"text": PASSAGES[2], "answer": ""},
]
TASKS = {
    "last_word": {
        "rows": [{"text": text} for text in PASSAGES],
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.rsplit(' ', 1)[0]}}",
        "doc_to_target": "{{' ' + text.rsplit(' ', 1)[1]}}",
    },
    "choice": {
        "rows": QUESTIONS,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "rolling": {
        "rows": [{"text": " ".join(PASSAGES)}, {"text": "Short."}],
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
    "completion": {
        "rows": PROMPTS,
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [",", "\n\n"], "max_gen_toks": 6, "do_sample": False},
    },
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(autouse=True)
def unreported(monkeypatch):
    """`datasets` would report each load of a local file to its makers."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The task files, and GPT-2's tokenizer with a chat template and a BOS token."""
    folder = tmp_path_factory.mktemp("tasks")
    for name, task in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in task["rows"]))
        config = {key: value for key, value in task.items() if key != "rows"} | {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(data)},
                "cache_dir": str(folder / "cache"),
            },
            "test_split": "test",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, add_bos_token=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "chat")
    return folder


@pytest.fixture(scope="module")
def ours(server):
    return SGLangExtLM(url=server.url, max_length=WINDOW)


def hf(**options):
    return HFLM(load(GPT2), max_length=WINDOW, **options)


def outcome(model, folder, names, **options):
    tasks = TaskManager(include_path=str(folder), include_defaults=False).load(names)
    return evaluate(model, tasks, bootstrap_iters=0, **options)


def check_same(found, expected):
    """Every metric, and every answer behind it."""
    for task, metrics in expected["results"].items():
        numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
        assert numbers
        assert {name: found["results"][task][name] for name in numbers} == pytest.approx(
            numbers, rel=TOLERANCE
        )
        for a, b in zip(found["samples"][task], expected["samples"][task], strict=True):
            assert a["arguments"] == b["arguments"]
            if task != "completion":
                close(np.array(a["resps"], float), np.array(b["resps"], float), 5 * TOLERANCE)
            elif not GPU:  # bfloat16 may break a near tie the other way
                assert a["resps"] == b["resps"]


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


@pytest.mark.parametrize("task", TASKS)
def test_a_task_gives_the_metrics_of_hf(ours, folder, task):
    check_same(outcome(ours, folder, [task]), outcome(hf(), folder, [task]))


def test_chat_templates_and_a_bos_token_as_in_hf(server, folder):
    chat = str(folder / "chat")
    models = SGLangExtLM(url=server.url, tokenizer=chat, max_length=WINDOW), hf(tokenizer=chat)
    options = {"apply_chat_template": True, "system_instruction": "Be brief.", "limit": 2}
    found, expected = (outcome(m, folder, ["choice", "completion"], **options) for m in models)
    assert found["samples"]["choice"][0]["arguments"][0][0].startswith("system: Be brief.\nuser:")
    check_same(found, expected)
    for text in "Hello", "<|endoftext|>Hello":
        assert models[0].tok_encode(text) == models[1].tok_encode(text) == [50256, 15496]


def test_the_eval_command(server, folder, tmp_path, capfd, caplog):
    with proxy(server.url) as relay, caplog.at_level("INFO"):
        main(
            f"eval --model_args base_url={relay.url}/v1,max_length={WINDOW},api_key=hush "
            f"--batch_size 2 --tasks {folder}/last_word.yaml --output_path {tmp_path}".split()
        )
    [path] = (tmp_path / GPT2.replace("/", "__")).glob("results*.json")
    saved, expected = json.loads(path.read_text()), outcome(hf(), folder, ["last_word"])
    printed = "".join(capfd.readouterr()) + caplog.text
    assert saved["config"]["model"] == "sglang-ext" and "last_word" in printed
    assert relay.keys == {"Bearer hush"} and "hush" not in printed + path.read_text()
    for name in "acc,none", "perplexity,none":
        wanted = pytest.approx(expected["results"]["last_word"][name], rel=TOLERANCE)
        assert saved["results"]["last_word"][name] == wanted
    assert get_model("dummy").__name__ == "DummyLM"


def test_sampling_options_reach_the_server(ours):
    sampled = {"do_sample": True, "temperature": 5.0, "max_gen_toks": 3}
    assert len(set(ours.generate_until(requests(*[("Monday,", sampled)] * 4)))) > 1
    narrow = requests(("Monday,", sampled | {"top_k": 1}), ("Monday,", {"max_gen_toks": 3}))
    first, second = ours.generate_until(narrow)
    assert first == second != ""


def test_stop_strings_apply_after_the_thinking(server, ours):
    asked = requests(("1, 2, 3, 4,", {"until": [","], "max_gen_toks": 6}))
    thinker = SGLangExtLM(url=server.url, think_end_token=" 5,")
    assert (ours.generate_until(asked), thinker.generate_until(asked)) == ([" 5"], ["6"])


def test_the_thinking_may_end_with_an_id_or_a_special_token(server, encode, tmp_path):
    asked = requests(("1, 2, 3, 4,", {"until": ["7"], "max_gen_toks": 6}))
    [five] = encode(" 5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["Ġ5"]})
    tokenizer.save_pretrained(tmp_path)
    for options in {"think_end_token": five}, {"think_end_token": "Ġ5", "tokenizer": str(tmp_path)}:
        assert SGLangExtLM(url=server.url, **options).generate_until(asked) == [", 6, "]


def test_a_continuation_that_one_token_would_swallow(ours, encode):
    [(logprob, _)] = ours.loglikelihood(requests(("The capital of Fra", "nce")))
    ids = encode("nce")
    close(logprob, pick(reference(GPT2, encode("The capital of Fra"), ids), ids).sum())


def test_what_cannot_be_honoured_is_named(server, ours):
    for options, words in [
        ({"dtype": "float16"}, "dtype: not an option for a model that is already running"),
        ({"pretrained": "other"}, f"pretrained is other, but {GPT2} is served"),
        ({"max_length": 1025}, "max_length must be from 1 to the context window, 1024"),
    ]:
        with pytest.raises(ValueError, match=words):
            SGLangExtLM(url=server.url, **options)
    with pytest.raises(ValueError, match="needs pretrained=NAME or url=URL"):
        SGLangExtLM()
    with pytest.raises(ValueError, match="does not support num_beams"):
        ours.generate_until(requests(("a", {"num_beams": 4})))
    with pytest.raises(ValueError, match="max_gen_toks of 256 fills the max_length of 24"):
        ours.generate_until(requests(("a", {})))
    with pytest.raises(ValueError, match="has 25 tokens, and max_length is 24"):
        ours.loglikelihood(requests(("a", " b" * 25)))


def guided(context, negative, ids, scale):
    rows = scale * reference(GPT2, context, ids) + (1 - scale) * reference(GPT2, negative, ids)
    return rows - np.logaddexp.reduce(rows, 1, keepdims=True)


@pytest.mark.parametrize("negative", [None, "Stay with"])
def test_guidance_scale_in_loglikelihood(server, encode, negative):
    model = SGLangExtLM(url=server.url, guidance_scale=1.5, negative_prompt=negative)
    pairs = [(head, f" {word}") for head, word in (text.rsplit(" ", 1) for text in PASSAGES)]
    pairs.append(("The ferry left at", " six in the morning"))
    for pair, (logprob, greedy) in zip(pairs, model.loglikelihood(requests(*pairs)), strict=True):
        context, ids = map(encode, pair)
        rows = guided(context, encode(negative) if negative else context[-1:], ids, 1.5)
        close(logprob, pick(rows, ids).sum(), 5 * TOLERANCE)
        assert greedy == (rows.argmax(1).tolist() == ids)


def test_guidance_scale_in_generation(server, ours, encode):
    context, ids = encode(prompt := "The dragon flew over Paris, and"), []
    for _ in range(6):
        ids.append(int(guided(context, context[-1:], [*ids, 0], 3)[-1].argmax()))
    model = SGLangExtLM(url=server.url, guidance_scale=3)
    plain, own = (prompt, {"max_gen_toks": 6}), (prompt, {"max_gen_toks": 6, "guidance_scale": 3})
    unguided, by_task = ours.generate_until(requests(plain, own))
    assert model.generate_until(requests(plain)) == [by_task] == [ours.tokenizer.decode(ids)]
    assert unguided != by_task


def test_our_keys_travel_where_a_router_keeps_them(server):
    asked = requests(*[("Monday,", {"max_gen_toks": n}) for n in (2, 3, 2)])
    with proxy(server.url) as relay:
        model = SGLangExtLM(url=relay.url, guidance_scale=3)
        relay.calls.clear()
        first, longer, again = model.generate_until(asked)
    assert first == again != longer and longer.startswith(first)
    for call in map(json.loads, relay.calls):
        assert call["session_params"] == {"custom_params": {"guidance_scale": 3}}
        assert call["sampling_params"].keys() == {"max_new_tokens", "stop", "temperature"}
    assert len(relay.calls) == 2


def test_a_request_whose_logprobs_are_not_finite_is_named(server):
    def spoil(reply):
        error = {"code": "not_finite", "message": "not finite"}
        return json.dumps(json.loads(reply) | {"results": [{"error": error}]}).encode()

    with proxy(server.url) as relay:
        model = SGLangExtLM(url=relay.url)
        relay.intercept = lambda *_: spoil
        with pytest.raises(ValueError, match="document 1: not finite"):
            model.loglikelihood_rolling(requests(("Short.",)))
        assert json.loads(relay.calls[-1])["on_error"] == "skip"
