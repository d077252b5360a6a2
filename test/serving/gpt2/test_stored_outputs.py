"""Outputs that earlier releases wrote with GPT-2."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.files import load, save
from support.harness import GPU
from support.scored import close

from sglang_ext.cli import main
from sglang_ext.data.rows import without_nulls


def test_the_command_keeps_format_1(run):
    """The stored file is also valid input, so scoring it again must give it back."""
    stored = Path(__file__).with_name("score_format_1.jsonl")
    shutil.copyfile(stored, "in.jsonl")
    run("in.jsonl --top-k 2 --output out.jsonl")

    def rounded(path):
        return [
            json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-3))
            for line in path.read_text().splitlines()
        ]

    assert load("out.jsonl") == rounded(stored)


@pytest.mark.parametrize("stored", ["score_format_1.jsonl", "score_format_1.parquet"])
def test_outputs_of_format_1_resume(run, stored):
    """The stored files have no record of their run."""
    shutil.copyfile(Path(__file__).with_name(stored), stored)
    old = load(stored)
    own = [{k: v for k, v in row.items() if k != "score" and v is not None} for row in old]
    save("in.jsonl", [*own, own[0]])
    assert "has no record" in run(f"in.jsonl --output {stored} --resume --top-k 2")
    *kept, new = load(stored)
    assert kept == old
    close(new["score"]["top_logprobs"], old[0]["score"]["top_logprobs"])


SCORE, BOUND = "score --top-k 2 --entropy", "compare --top-k 3"


@pytest.mark.parametrize(
    ("command", "stored", "count", "skipped"),
    [
        (SCORE, "score.jsonl", 12, 1),
        (SCORE, "score.parquet", 12, 1),
        (SCORE, "score_unfinished.parquet", 10, 1),
        (SCORE, "score_nan.jsonl", 12, 2),
        ("compare", "compare.jsonl", 12, 1),
        (BOUND, "compare.parquet", 12, 1),
        (BOUND, "compare_unfinished.parquet", 8, 1),
    ],
)
def test_outputs_of_0_1_0_resume_whole(
    server, tmp_path, monkeypatch, capfd, command, stored, count, skipped
):
    """All are from `in.jsonl`, whose eleventh row is bad. In one, the ninth has no sum."""
    shutil.copytree(Path(__file__).with_name("outputs_0_1_0"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    parts = sorted(Path(f"{stored}.parts").glob("*.part"))
    old = [row for part in parts for row in pq.read_table(part).to_pylist()] or load(stored)
    rows = load("in.jsonl")
    save("in.jsonl", [*rows, rows[0] | {"id": 12}])

    name, *flags = command.split()
    models = ["--url", server.url] if name == "score" else [server.url] * 2
    flags += ["--output", stored, "--resume", "--skip-errors", "--html", "page.html"]
    main([name, *models, "in.jsonl", *flags, *["--any-model"] * GPU])  # a GPU has another dtype

    printed, found = "".join(capfd.readouterr()), load(stored)
    assert "warning" not in printed and re.search(f" {skipped} (of 13 )?rows skipped", printed)
    assert [row["id"] for row in found] == list(range(13)) and len(old) == count
    assert without_nulls(found[:count]) == without_nulls(old)
    column, array = (
        ("score", "top_logprobs") if name == "score" else ("comparison", "other_logprobs")
    )
    close(found[-1][column][array], old[0][column][array])
    assert Path("page.html").read_text().count("<section>") == 14  # one row is a pair
    assert not Path(f"{stored}.parts").exists()
