"""`sglang-ext score`."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    GPT2,
    check_arrays,
    reference,
)

EOS = 50256


def command(server, *arguments, stdin=""):
    program = Path(sys.executable).with_name("sglang-ext")
    return subprocess.run(
        [program, "score", *arguments, "--url", server.url],
        input=stdin,
        capture_output=True,
        text=True,
    )


def test_the_command_on_plain_text(server, encode):
    texts = [f"Line number {n}." for n in range(11)]
    run = command(server, stdin="\n\n".join(texts))
    rows = [json.loads(line) for line in run.stdout.splitlines()]
    assert [row["text"] for row in rows] == texts
    check_arrays(rows[9]["score"], reference(GPT2, [EOS], encode(texts[9])), encode(texts[9]))
    logprobs = np.concatenate([row["score"]["logprobs"] for row in rows])
    assert f"11 items, 44 tokens, perplexity {math.exp(-logprobs.mean()):.2f}"[:-1] in run.stderr


def test_the_command_keeps_format_1(server, tmp_path):
    """The stored file is also valid input, so scoring it again must give it back."""
    stored = Path(__file__).with_name("score_format_1.jsonl")
    run = command(server, stored, "--top-k", "2", "--output", tmp_path / "out.jsonl")
    assert (run.returncode, run.stdout) == (0, "")

    def rounded(path):
        return [
            json.loads(line, parse_float=lambda x: pytest.approx(float(x), abs=1e-3))
            for line in path.read_text().splitlines()
        ]

    assert [
        json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()
    ] == rounded(stored)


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
