"""Templates, choices and short results, from the command and from `TableScorer`."""

import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax
from support.files import load, save
from support.harness import ROOT, output_of
from support.scored import close, pick, random_ids, reference

from sglang_ext import TableScorer
from sglang_ext.cli import main

EOS = 50256
TEXTS = [{"id": n, "text": f"Text number {n}." * (n % 5)} for n in range(60)]


def total(model, context, continuation):
    return pick(reference(model, context, continuation), continuation).sum()


def check_same(found, expected):
    for row, other in zip(found, expected, strict=True):
        ours, theirs = (each["score"] or {"top_logprobs": 0} for each in (row, other))
        assert (row["id"], row["text"], ours.keys()) == (other["id"], other["text"], theirs.keys())
        close(ours["top_logprobs"], theirs["top_logprobs"])


def test_choices_of_a_column_after_a_template(run, model, encode):
    options = [["yes", "not at all", "no"], ["5"]]
    rows = [{"Q": q, "options": x} for q, x in zip(("{{ 7 * 7 }}?", "Two?"), options, strict=True)]
    save("in.jsonl", rows)
    Path("t.jinja").write_bytes("Q: {{ Q }}\r\nA: \r\n".encode("utf-16"))
    arguments = "in.jsonl --template t.jinja --choices-field options --output out.parquet --resume"
    run(f"{arguments} --limit 1")
    assert "2 items, 6 tokens" in run(arguments)
    for row in load("out.parquet"):
        context, found = encode(f"Q: {row['Q']}\nA:"), row["choice_score"]
        choices = [encode(f" {text}") for text in row["options"]]
        close(found["sum_logprobs"], sums := [total(model, context, ids) for ids in choices])
        close(found["probs"], softmax(sums))
        assert (found["num_tokens"], found["best"]) == (list(map(len, choices)), np.argmax(sums))
    Path("t.jinja").write_text("{{ Q }}")
    assert "another --template" in run(arguments, status=1)


def test_short_results_of_the_first_tokens(run, server, model, encode, capfd):
    ids = random_ids(3000, 0, 5000)  # far past the window
    save("in.jsonl", [{"text": ids}, {"text": "Two words"}, {"text": ""}, {"text": "Left out"}])
    flags = "in.jsonl --no-arrays --max-tokens 5 --output out.jsonl --resume"
    run(f"{flags} --limit 1")
    main(["score", *flags.split(), "--limit=3", "--json", "--url", server.url])
    sums = [total(model, [EOS], ids[:5]), total(model, [EOS], encode("Two words"))]
    first, second, empty = (row["score"] for row in load("out.jsonl"))
    assert list(first) == ["sum_logprob", "num_tokens", "is_greedy", "weight_version"]
    close([first["sum_logprob"], second["sum_logprob"]], sums)
    summary = {"items": 2, "tokens": 7, "sum_logprob": sum(sums), "skipped": 1}
    summary["perplexity"] = np.exp(-sum(sums) / 7)
    assert empty is None and json.loads(capfd.readouterr().out) == pytest.approx(summary, rel=1e-3)
    assert "--top-k gives an array" in run("in.jsonl --no-arrays --top-k 2", status=1)

    run("in.jsonl --limit 1 --max-tokens 40 --stride 8 --window 16 --output windows.jsonl")
    assert load("windows.jsonl")[0]["score"]["token_ids"] == ids[:40]


def test_a_table_gets_the_commands_columns(run, server):
    pq.write_table(table := pa.Table.from_pylist(TEXTS), "in.parquet")
    run("in.parquet --top-k 2 --skip-errors --output out.parquet")
    expected = pq.read_table("out.parquet")
    with TableScorer(url=server.url, top_k=2, skip_errors=True) as scorer:
        for part in table, table.slice(0, 1), table.slice(0, 0), expected:
            assert scorer(part).schema == expected.schema
        check_same(scorer(table).to_pylist(), expected.to_pylist())
        for workers in None, 2:
            dataset = datasets.Dataset(table).with_format("arrow")
            mapped = dataset.map(scorer, batched=True, batch_size=7, num_proc=workers)
            check_same(mapped.to_list(), expected.to_pylist())
        assert len({datasets.fingerprint.Hasher.hash(scorer) for _ in range(2)}) == 2
        with pytest.raises(TypeError, match="pyarrow"):
            scorer({"text": ["a"]})
    with pytest.raises(ValueError, match=r"row 2: .*1000000"):
        TableScorer(url=server.url, field="ids")(pa.table({"ids": [[5], [10**6]]}))
    with pytest.raises(TypeError, match="no option topk"):
        TableScorer(url=server.url, topk=2)


def test_ray_data_with_an_actor_that_is_killed(run, server):
    pq.write_table(pa.Table.from_pylist(TEXTS), "in.parquet")
    run("in.parquet --top-k 2 --output plain.parquet")
    output_of(ROOT / "test/support/ray_cluster.py", server.url, Path.cwd(), cold=True)
    assert Path("killed").exists() and len(list(Path().glob("actor.*"))) >= 3
    check_same(pq.read_table("out").sort_by("id").to_pylist(), load("plain.parquet"))
