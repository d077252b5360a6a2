"""`sglang-ext score`."""

import gzip
import json
import math
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from support.files import load, opened, save
from support.harness import GPU, TOLERANCE
from support.scored import check_arrays, close, pick, random_ids, reference

EOS = 50256
STORY = (
    "The ferry left at six, and by the time it reached the island the rain had stopped for good."
)


def command(server, *arguments, stdin=""):
    program = Path(sys.executable).with_name("sglang-ext")
    return subprocess.run(
        [program, "score", *arguments, "--url", server.url],
        input=stdin,
        capture_output=True,
        text=True,
    )


def test_the_command_on_plain_text(server, model, encode):
    texts = [f"Line number {n}." for n in range(11)]
    run = command(server, stdin="\n\n".join(texts))
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [row["text"] for row in rows] == texts
    check_arrays(rows[9]["score"], reference(model, [EOS], encode(texts[9])), encode(texts[9]))
    logprobs = np.concatenate([row["score"]["logprobs"] for row in rows])
    perplexity = re.search(r"11 items, 44 tokens, perplexity ([\d.]+)", run.stderr)[1]
    assert float(perplexity) == pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)


def test_an_output_file_leaves_standard_output_empty(server, tmp_path):
    run = command(server, "--output", tmp_path / "out.jsonl", stdin="a")
    assert (run.returncode, run.stdout, len(load(f"{tmp_path}/out.jsonl"))) == (0, "", 1)


def test_the_table(server, model, encode):
    header, row = command(server, "--table", stdin="a\x1b[2Jb").stdout.splitlines()
    ids = encode("a\x1b[2Jb")
    tokens, logprob, _, text = row.split()
    assert header.split() == ["tokens", "logprob", "perplexity", "text"]
    assert (int(tokens), text) == (len(ids), "a\\x1b[2Jb")
    close(float(logprob), pick(reference(model, [EOS], ids), ids).sum(), 0.01 + TOLERANCE)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("{oops", "line 3: not JSON"),
        ('{"prompt": "a"}', 'line 3: expected an object with "continuation" or "text"'),
        ('{"text": "a", "score": 0.5}', "line 3: the result would replace"),
        ('{"text": [99999]}', "line 3: continuation: token id 99999"),
    ],
)
def test_the_command_names_a_bad_line(server, second, words):
    run = command(server, stdin='{"text": "a"}\n\n' + second)
    assert run.returncode == 1 and words in run.stderr and "Traceback" not in run.stderr


def test_standard_input_in_utf_16(server):
    program = Path(sys.executable).with_name("sglang-ext")
    data = "café\r\n\r\n日本\r\n".encode("utf-16")
    output = subprocess.check_output([program, "score", "--url", server.url], input=data)
    assert [json.loads(line)["text"] for line in output.splitlines()] == ["café", "日本"]


def test_the_scoring_flags_and_gzip(run, model, encode):
    Path("in.jsonl.gz").write_bytes(gzip.compress(json.dumps({"body": STORY}).encode()))
    run(
        "in.jsonl.gz --field body --output out.jsonl.gz --temperature 0.5 --entropy --ranks "
        "--top-k 3 --candidate-ids 11,13"
    )
    result, ids = (
        json.loads(gzip.decompress(Path("out.jsonl.gz").read_bytes()))["score"],
        encode(STORY),
    )
    assert {"entropy", "ranks"} <= result.keys()
    check_arrays(result, reference(model, [EOS], ids, 0.5), ids, 3, [11, 13])


def test_guidance_scale_on_the_command(run, model, encode):
    item = {"context": "The ferry left at", "continuation": " six sharp"}
    save("in.jsonl", [item, item | {"negative_context": "Meet me at"}])
    run("in.jsonl --guidance-scale 1.5 --output out.jsonl")
    context, ids = encode(item["context"]), encode(item["continuation"])
    for row, negative in zip(load("out.jsonl"), [context[-1:], encode("Meet me at")], strict=True):
        rows = 1.5 * reference(model, context, ids) - 0.5 * reference(model, negative, ids)
        check_arrays(row["score"], rows - np.logaddexp.reduce(rows, 1, keepdims=True), ids)


def strided(model, context, continuation, window, stride):
    """Each token's reference row, from the tokens that its window holds before it."""
    ids = context + continuation
    first_end = window + 1 if len(context) <= window else len(context) + stride
    rows, start = [], len(context)
    for end in (*range(first_end, len(ids), stride), len(ids)):
        rows.append(reference(model, ids[max(0, end - window - 1) : start], ids[start:end]))
        start = end
    return np.concatenate(rows)


def test_stride_scores_every_token_in_its_window(run, model, encode):
    ids, candidates = encode(STORY), [[n, n + 1] for n in range(len(encode(STORY)))]
    cases = [
        ({"text": STORY, "candidate_ids": candidates}, [EOS], ids),
        ({"text": "It fits."}, [EOS], encode("It fits.")),
        ({"context": "The ferry ", "continuation": STORY[10:]}, ids[:2], ids[2:]),
        ({"context": ids[:14], "continuation": ids[14:]}, ids[:14], ids[14:]),
        ({"context": STORY, "continuation": ids[:3]}, ids, ids[:3]),
    ]
    save("in.jsonl", [item for item, _, _ in cases])
    run("in.jsonl --stride 5 --window 8 --top-k 2 --ranks --output out.jsonl")
    for row, (item, context, scored) in zip(load("out.jsonl"), cases, strict=True):
        rows = strided(model, context, scored, 8, 5)
        check_arrays(row["score"], rows, scored, 2, item.get("candidate_ids"))
        close(row["score"]["sum_logprob"], pick(rows, scored).sum(), 10 * TOLERANCE)


def test_a_document_longer_than_the_models_window(run, model):
    ids = random_ids(1030, seed=0, vocab=EOS)
    save("in.jsonl", [{"text": ids}])
    assert "line 1: has 1031 tokens" in (messages := run("in.jsonl", status=1))
    assert "--stride scores long items" in messages
    assert "must not exceed the window, 1024" in run("in.jsonl --stride 1025", status=1)
    run("in.jsonl --stride 512 --output out.jsonl")
    [row] = load("out.jsonl")
    assert row["score"]["token_ids"] == ids
    close(row["score"]["logprobs"][-6:], pick(reference(model, ids[5:-6], ids[-6:]), ids[-6:]))


def test_parquet_keeps_format_1(run, model, encode):
    own = pa.table(
        {
            "id": pa.array(range(10), pa.int16()),
            "body": [f"Row {n}" + " again" * n for n in range(10)],
            "seen": pa.array([datetime(2020, 1, 2)] * 10, pa.timestamp("ns")),
            "price": [Decimal("1.50")] * 10,
            "kind": pa.array(["a", "b"] * 5).dictionary_encode(),
        }
    )
    pq.write_table(own, "in.parquet")
    flags = "--field body --top-k 2 --candidate-ids 5,6,7 --entropy --ranks"
    run(f"in.parquet --output out.parquet {flags}")
    table, ints, floats = pq.read_table("out.parquet"), pa.list_(pa.int32()), pa.list_(pa.float32())
    assert table.schema.metadata[b"sglang_ext.format"] == b"1"
    assert table.schema.field(-1).type == pa.struct(
        {
            "token_ids": ints,
            "logprobs": floats,
            "sum_logprob": pa.float64(),
            "is_greedy": pa.bool_(),
            "weight_version": pa.string(),
            "top_ids": pa.list_(ints),
            "top_logprobs": pa.list_(floats),
            "candidate_logprobs": pa.list_(floats),
            "entropy": floats,
            "ranks": ints,
        }
    )
    assert table.drop("score").schema == own.schema
    assert table.drop("score").to_pylist() == own.to_pylist()
    assert sorted(os.listdir()) == ["in.parquet", "out.parquet"]

    run(f"out.parquet --output out.jsonl {flags}")
    last, ids = load("out.jsonl")[-1], encode(own["body"][-1].as_py())
    assert (last["seen"], last["price"]) == ("2020-01-02T00:00:00", "1.50")
    for result in last["score"], table["score"][-1].as_py():
        check_arrays(result, reference(model, [EOS], ids), ids, 2, [5, 6, 7])


def test_parquet_takes_fields_that_appear_late_and_names_those_that_clash(run, model):
    late = {"continuation": "b", "weight": 0.5, "tags": {"y": 2}, "candidate_ids": [[1, 2]]}
    early = [{"text": "a", "weight": 1, "tags": {"x": 1}}] * 9
    save("in.jsonl", [*early, late])
    run("in.jsonl --output out.parquet")
    *_, before, last = rows = load("out.parquet")
    assert [row["weight"] for row in rows] == [1] * 9 + [0.5]
    assert (rows[0]["continuation"], last["tags"]) == (None, {"x": None, "y": 2})
    assert before["score"]["candidate_logprobs"] is rows[0]["score"]["candidate_logprobs"] is None
    close(last["score"]["candidate_logprobs"], reference(model, [EOS], [0])[:, 1:3])
    for count in 1, 8:  # within a batch, and between two
        save("in.jsonl", [*early[:count], {"text": "a", "weight": "heavy"}])
        messages = run("in.jsonl --output out.parquet", status=1)
        assert f"line {count + 1}:" in messages and "weight" in messages
    assert load("out.parquet") == rows


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_resume_after_a_kill(run, server, output):
    """The first run has scored 8 lines, and waits for more, when it is killed."""
    texts = [f"Line number {n}." for n in range(12)]
    Path("in.txt").write_text("\n".join(texts))
    summary = run("in.txt --output whole.jsonl").splitlines()[-1].strip()
    program = Path(sys.executable).with_name("sglang-ext")
    with subprocess.Popen(
        [program, "score", "--url", server.url, "--output", output],
        stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | {"TQDM_MININTERVAL": "0"},
    ) as first:  # fmt: skip
        first.stdin.write("".join(f"{text}\n" for text in texts[:9]).encode())
        first.stdin.flush()
        shown = b""
        while b"8 items" not in shown:
            shown += (more := first.stderr.read1())
            assert more, shown
        first.kill()
    if output == "out.jsonl":
        os.truncate(output, os.path.getsize(output) - 20)

    kept, messages = 7 if output == "out.jsonl" else 8, []
    computed = server.prefilled(lambda: messages.append(run(f"in.txt --output {output} --resume")))
    assert computed == 4 * (
        12 - kept + (min(kept, 8) if GPU else 1)
    )  # and the rows that are checked
    assert summary.split("perplexity")[0] in messages[0]
    found, whole = load(output), load("whole.jsonl")
    assert [row["text"] for row in found] == texts
    close(*([row["score"]["logprobs"] for row in rows] for rows in (found, whole)))

    Path("in.txt").write_text("\n".join([*texts, "One more."]))
    run(f"in.txt --output {output} --resume --html page.html --top-k 0")
    assert load(output)[:-1] == found and load(output)[-1]["text"] == "One more."
    assert Path("page.html").read_text().count("<section>") == 13


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_the_page_in_a_browser(run, model, encode):
    texts = [
        STORY * 2,
        '</span><script>document.title = "ran"</script><img src=x> &amp; "{{ 1 }}" <!--',
        "\n  Two\r\nlines\twith 日本語, привет and 😀",
    ]
    pair = {"context": "<b>The capital of France is ", "continuation": "Paris"}
    save("<i>.jsonl", [*({"text": text} for text in texts), pair])
    summary = run("<i>.jsonl --html page.html --output out.jsonl").splitlines()[-1].strip()
    with opened("page.html") as page:
        assert page.title() == "Logprobs of <i>.jsonl"
        assert page.locator("script, img, b, i").count() == 0
        assert page.locator(".text").all_text_contents() == [*texts, "".join(pair.values())]
        assert page.locator("footer").inner_text() == summary

        ids = encode(texts[0])
        rows, tokens = reference(model, [EOS], ids), page.locator("section").first.locator(".token")
        colours = tokens.evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
        opacity = [float(colour.rstrip(")").split(",")[3]) for colour in colours]
        close(opacity, np.minimum(-pick(rows, ids), 12) / 12 * 0.85, 0.06)

        note = "token => getComputedStyle(token, '::after').content"
        assert tokens.nth(4).evaluate(note) == "none"
        tokens.nth(4).hover()
        own, likeliest = tokens.nth(4).evaluate(note).split("likeliest:")
        assert " six" in own and likeliest.count("%") == 5
        best = transformers.AutoTokenizer.from_pretrained(model).decode([rows[4].argmax()])
        assert likeliest.split('\\"')[1] == best
