"""GPT-2 as a teacher: the docs' recipes, the example, TRL, and `compare` with DistilGPT2."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.files import load
from support.harness import COMMAND, GPT2, ROOT, output_of, run_program
from support.recipes import follow
from support.scored import close, head_inputs, pick, reference

STUDENT, EOS = "distilbert/distilgpt2", 50256
TEXTS = (ROOT / "examples/sample.txt").read_text().splitlines()
# TRL's client needs vLLM only to send weights. So that the loss can be computed again, the student
# has no dropout, and the texts that it samples are printed.
BEFORE_TRL = """
import torch
import trl.generation.vllm_client as client

def ask(self, original=client.VLLMClient.get_sequence_logprobs, **call):
    print("\\nasked", list(map(list, zip(call["sequences"], call["prompt_lengths"]))))
    return original(self, **call)

client.is_vllm_available, client.VLLMClient.get_sequence_logprobs = lambda: True, ask
torch.nn.Dropout.p = property(lambda self: 0.0, lambda self, p: None)
torch.optim.AdamW.step = lambda self, closure=None: None  # the student stays its checkpoint
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def both(context, continuation):
    return (reference(name, context, continuation) for name in (GPT2, STUDENT))


def kl(p, q):
    return (np.exp(p) * (p - q)).sum(1)


def normalized(logprobs):
    return logprobs - np.logaddexp.reduce(logprobs, 1, keepdims=True)


def with_the_rest(logprobs):
    return np.c_[logprobs, np.log1p(-np.exp(logprobs).sum(1))]


def check_loss(printed, expected):
    close(float(printed.split()[-1]), expected.mean(), 0.006)


def test_the_recipe_for_a_stored_top_k(server, encode):
    teacher, student = both([EOS], encode(TEXTS[0]))
    top = np.argsort(-teacher)[:, :20]
    printed = follow("distillation.md", "Stored top k", server.url)
    check_loss(printed, kl(normalized(pick(teacher, top)), pick(student, top)))


def test_the_recipe_for_stored_hidden_states(server, encode):
    printed = follow("distillation.md", "Stored hidden states", server.url)
    check_loss(printed, kl(*both([EOS], encode(TEXTS[0]))))
    for row in load("teacher.parquet"):
        close(row["score"]["hidden_states"], head_inputs(GPT2, [EOS], encode(row["text"])))


def test_hidden_states_are_cut_into_windows_and_resumed(run, encode):
    Path("in.txt").write_text(TEXTS[3])
    run("in.txt --hidden-states --stride 4 --window 8 --output out.jsonl")
    ids, found = encode(TEXTS[3]), load("out.jsonl")[0]["score"]["hidden_states"]
    close(found[:8], head_inputs(GPT2, [EOS], ids[:8]))
    close(found[-4:], head_inputs(GPT2, ids[-9:-4], ids[-4:]))
    resumed = "in.txt --stride 4 --window 8 --output out.jsonl --resume"
    assert "another --hidden-states" in run(resumed, status=1)
    assert "16 tokens" in run(f"{resumed} --hidden-states")


def test_the_recipe_on_policy(server):
    prompt, answer = [464, 3139, 286, 4881], []
    for _ in range(8):
        answer.append(reference(STUDENT, prompt + answer, [0]).argmax())
    teacher, student = both(prompt, answer)
    top = np.argsort(-student)[:, :16]
    expected = kl(normalized(pick(student, top)), normalized(pick(teacher, top)))
    check_loss(follow("distillation.md", "On-policy", server.url), expected)


def test_the_recipe_for_slime(server):
    printed = follow("distillation.md", "slime", server.url)
    check_loss(printed, reference(GPT2, [464, 3139, 286, 4881, 318], [6342])[:, 6342])


def test_the_recipe_for_trl(server):
    """The loss is the KL over the teacher's top 20 and the rest."""
    printed, losses = follow("distillation.md", "TRL", server.url, BEFORE_TRL), []
    for step in map(json.loads, re.findall(r"^asked (.*)", printed, re.M)):
        parts = (both(ids[:start], ids[start:]) for ids, start in step)
        teacher, student = map(np.concatenate, zip(*parts, strict=True))
        top = np.argsort(-teacher)[:, :20]
        losses.append(kl(*(with_the_rest(pick(rows, top)) for rows in (teacher, student))).mean())
    assert len(losses) == 2
    close(float(re.search(r"'train_loss': '?([\d.]+)", printed)[1]), np.mean(losses), 0.005)


def test_trls_client_gets_right_values(server, encode, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    sequences, starts = [encode(text) for text in TEXTS[1:4]], [3, 1, 5]
    client = vllm_client.VLLMClient(server.url)
    found = client.get_sequence_logprobs(sequences, starts, temperature=0.7, chunk_size=2)
    for item, (ids, start) in enumerate(zip(sequences, starts, strict=True)):
        rows = reference(GPT2, ids[:start], ids[start:])
        close(found["logprobs"][item], -np.sort(-rows)[:, :100])
        close(found["logprobs"][item], pick(rows, found["logprob_token_ids"][item]))
        close(found["actual_logprobs"][item], pick(rows, ids[start:])[:, None])


def test_the_example_lowers_the_kl_on_other_text(server, encode):
    output = run_program("examples/distillation.py", f"--teacher {server.url}", cold=False)
    before, after = map(float, re.findall(r"other text, \w+: (\S+)", output))
    close(before, np.concatenate([kl(*both([EOS], encode(text))) for text in TEXTS]).mean())
    assert after < 0.97 * before


def test_compare_equals_transformers(server, encode):
    files = ROOT / "examples/sample.txt", "--json"
    found = json.loads(output_of(COMMAND, "compare", server.url, STUDENT, *files, starts=1))
    rows = [encode(text) for text in TEXTS]
    teacher, student = map(np.concatenate, zip(*(both([EOS], ids) for ids in rows), strict=True))
    ids, each = np.concatenate(rows), kl(teacher, student)
    assert (found["tokens"], found["exact"]) == (len(ids), True)
    close(
        [found["kl"][key] for key in ("mean", "median", "p99", "max")],
        [each.mean(), *np.quantile(each, [0.5, 0.99, 1])],
    )
    close(found["top1_agreement"], (teacher.argmax(1) == student.argmax(1)).mean())
    close(np.log(found["perplexity"]), [-pick(model, ids).mean() for model in (teacher, student)])
    assert (
        f"mean {each.mean():.4g} ± {found['kl']['stderr']:.2g},"
        in (ROOT / "docs/compare.md").read_text()
    )

    same = json.loads(output_of(COMMAND, "compare", server.url, server.url, *files))
    assert same["kl"]["max"] < 1e-6 and same["top1_agreement"] == 1 and same["exact"]
