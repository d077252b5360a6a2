"""The script for LAMBADA, and the docs' figures."""

import math
import os
from pathlib import Path

import pytest
from bench.lambada import measure
from support.files import save
from support.guided import guided_rows
from support.harness import GPT2
from support.scored import pick

LAMBADA = Path(
    os.environ.get("LAMBADA", Path(__file__).parents[4] / "shared/data/lambada_test.jsonl")
)


def test_the_script_equals_transformers(server, encode, tmp_path):
    """It needs no data set. The words have one token and two, and only some are guessed."""
    passages = [
        ("They flew from Boston to the United States of", " America"),
        ("Mira gave the lamp to Ben. Nobody else wanted it, so the lamp stayed with", " Ben"),
        ("The baker locked the door and picked up his", " harmonica"),
    ]
    save(tmp_path / "in.jsonl", [{"text": context + word} for context, word in passages])
    for scale in 1, 1.5:
        found = measure(server.url, tmp_path / "in.jsonl", scale)
        guessed, loss = 0, 0
        for context, word in (map(encode, passage) for passage in passages):
            rows = guided_rows(GPT2, context, None, word, scale)
            guessed += rows.argmax(1).tolist() == word
            loss -= pick(rows, word).sum() / 3
        assert 0 < found["right"] == guessed < 3
        assert found["perplexity"] == pytest.approx(math.exp(loss), rel=2e-3)


@pytest.mark.skipif(not LAMBADA.exists(), reason="set LAMBADA to the path of lambada_test.jsonl")
def test_lambada(server):
    plain, guided = (measure(server.url, LAMBADA, scale, count=200) for scale in (1, 1.5))
    assert (plain["right"], guided["right"]) == (74, 94)
    assert plain["perplexity"] == pytest.approx(35.736, abs=2e-3)
