"""Outputs that earlier releases wrote with GPT-2."""

import json
import shutil
from pathlib import Path

import pytest
from support.files import load, save
from support.scored import close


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
