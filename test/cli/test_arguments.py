"""What the command settles before it needs a model."""

import json
import subprocess
import sys
from importlib.metadata import version

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sglang_ext.cli import main
from sglang_ext.cli.eval import with_our_model

RESULT = {"token_ids": [1], "logprobs": [-1.0], "sum_logprob": -1.0, "is_greedy": False}


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """The status and the messages. No model can load here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sglang", None)
    (tmp_path / "in.txt").write_text("one\ntwo\n")

    def run(arguments):
        try:
            main(arguments.split())
        except SystemExit as stop:
            return stop.code, capfd.readouterr().err
        return 0, capfd.readouterr().err

    return run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--top-k 1025", "--top-k must be between 0 and 1024"),
        ("--temperature 0", "temperature: Input should be greater than 0"),
        ("--stride 0", "--stride must be at least 1"),
        ("--window 8", "--window needs --stride"),
        ("--resume", "--resume needs --output"),
        ("--resume --output out.jsonl.gz", "--resume needs an --output that is not compressed"),
        (
            "--output a.pq.gz",
            "--output: Parquet is compressed already, and takes no further suffix",
        ),
        ("--output ./in.txt", "--output would overwrite the input"),
        ("--html in.txt", "--html would overwrite the input"),
        ("--html out --output out", "--html would overwrite --output"),
        ("--output o.csv", "--output: results hold arrays, so write .jsonl or .parquet, not .csv"),
        ("--output .", "--output would overwrite the input"),
        ("--encoding hex", "--encoding: hex is not a known encoding"),
        ("--concurrency 0", "--concurrency must be at least 1"),
        ("--table --output o", "--table prints its results, and cannot be combined with --output"),
        ("missing*.txt", "no file is named missing*.txt"),
        ("--output memory://out.parquet", "--output must be a local file"),
    ],
)
def test_bad_flags_are_named_and_write_nothing(run, tmp_path, flags, words):
    assert run(f"score in.txt {flags}") == (1, f"sglang-ext: {words}\n")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"in.txt": "one\ntwo\n"}


@pytest.mark.parametrize(
    ("texts", "result", "flags", "words"),
    [
        (["one", "other"], RESULT, "", "item 2 of the output is not line 2 of the input"),
        (["one", "two", "three"], RESULT, "", "item 3 of the output lies beyond the end"),
        (["one"], None, "", "item 1 of the output has no result"),
        (["one"], RESULT, "--top-k 2", "scored with another --top-k"),
        (["one"], RESULT, "--ranks", "scored with another --ranks"),
        (["one"], RESULT | {"entropy": [1.0]}, "", "scored with another --entropy"),
        (["one"], RESULT, "--candidate-ids 4,5", "scored with another --candidate-ids"),
    ],
)
def test_resume_leaves_another_runs_output_alone(run, tmp_path, texts, result, flags, words):
    stored = "".join(json.dumps({"text": text, "score": result}) + "\n" for text in texts) + '{"te'
    (tmp_path / "out").write_text(stored)
    status, messages = run(f"score in.txt --output out --resume {flags}")
    assert status == 1 and words in messages and (tmp_path / "out").read_text() == stored


def test_resuming_a_finished_run_needs_no_model(run, tmp_path):
    stored = "".join(json.dumps({"text": text, "score": RESULT}) + "\n" for text in ("one", "two"))
    (tmp_path / "out").write_text(stored)
    status, messages = run("score in.txt --output out --resume")
    assert status == 0 and messages.startswith("2 items, 2 tokens, perplexity 2.718")
    assert (tmp_path / "out").read_text() == stored


@pytest.mark.parametrize("stored", ["my notes", '{"text":"one"}'])
def test_resume_leaves_an_unrelated_line_alone(run, tmp_path, stored):
    (tmp_path / "out").write_text(stored)
    status, messages = run("score in.txt --output out --resume")
    assert status == 1 and "is not an output for this input" in messages
    assert (tmp_path / "out").read_text() == stored


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([2**60 + 1, *range(1, 9), 1.5], 'line 10: "id" does not fit'),
        ([{"a": [0.5]}, *[None] * 8, {"a": [2**60 + 1]}], 'line 10: "id" does not fit'),
        ([1, 2, "c"], 'line 3: "id" does not fit'),
        ([10**30], 'line 1: "id" does not fit'),
        ([{}], 'cannot store "id"'),
    ],
)
def test_what_parquet_cannot_hold_shows_in_the_first_read(run, tmp_path, values, words):
    rows = (json.dumps({"id": value, "text": "a"}) + "\n" for value in values)
    (tmp_path / "in.jsonl").write_text("".join(rows))
    status, messages = run("score in.jsonl --output out.parquet")
    assert status == 1 and words in messages and len(list(tmp_path.iterdir())) == 2


def test_the_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (
        0,
        f"sglang-ext {version('sglang-ext')}\n",
    )


def test_sglangs_flags_need_a_model(run):
    status, messages = run("score in.txt --url http://127.0.0.1:1 --tp-size 2")
    assert status == 2 and "--tp-size (SGLang's flags need --model)" in messages


def test_eval_names_the_missing_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    status, messages = run("eval --tasks any")
    assert status == 1 and 'pip install ".[eval]"' in messages


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("--tasks a", "run --model sglang-ext --tasks a"),
        ("run --model hf", "run --model sglang-ext --model hf"),
        ("--config a.yaml", "run --config a.yaml"),
        ("ls tasks", "ls tasks"),
    ],
)
def test_eval_makes_our_model_the_default(given, passed):
    assert with_our_model(given.split()) == passed.split()


def test_the_command_starts_without_the_heavy_libraries():
    code = "import sys, sglang_ext.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sglang", "transformers", "lm_eval", "pyarrow", "duckdb"} & set(loaded)


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_skip_errors_does_not_overwrite_a_column_of_the_user(run, tmp_path, output):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": "b", "score_error": 0.1}\n')
    status, messages = run(f"score in.jsonl --skip-errors --output {output}")
    assert status == 1 and 'line 2: the result would replace its own "score_error"' in messages
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    "flags",
    [
        "--context-field instruction --context-field input",
        "--url http://a --url http://b",
        "--model a --model-path b",
        "--top-k 1 --top-k=2",
    ],
)
def test_a_flag_takes_one_value(run, flags):
    status, messages = run(f"score in.txt {flags}")
    assert status == 2 and "takes one value, and is given twice" in messages


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet"])
def test_a_shard_with_no_rows_gives_an_empty_output(run, tmp_path, name):
    schema = pa.schema({"id": pa.int8(), "Text": pa.string()})
    pq.write_table(schema.empty_table(), tmp_path / "in.parquet")
    (tmp_path / "in.jsonl").write_text("")
    (tmp_path / "in.csv").write_text("id,text\n")
    for output in ["out.jsonl", "out.parquet"] * 2:
        assert run(f"score {name} --top-k 2 --output {output}") == (0, "0 items, 0 tokens\n")
    table = pq.read_table(tmp_path / "out.parquet")
    assert (tmp_path / "out.jsonl").read_text() == "" and not len(table)
    assert table.column_names == [*schema.names * (name == "in.parquet"), "score"]
    assert table.schema.field("score").type.field("top_ids").type == pa.list_(pa.list_(pa.int32()))

    (tmp_path / "out.jsonl").write_text("earlier\n")
    assert "the earlier output stays" in run(f"score {name} --output out.jsonl")[1]
