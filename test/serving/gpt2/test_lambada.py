"""The docs' figures for LAMBADA."""

import os
from pathlib import Path

import pytest
from bench.lambada import measure

LAMBADA = Path(
    os.environ.get("LAMBADA", Path(__file__).parents[4] / "shared/data/lambada_test.jsonl")
)


@pytest.mark.skipif(not LAMBADA.exists(), reason="set LAMBADA to the path of lambada_test.jsonl")
def test_lambada(server):
    plain, guided = (measure(server.url, LAMBADA, scale, count=200) for scale in (1, 1.5))
    assert (plain["right"], guided["right"]) == (74, 94)
    assert plain["perplexity"] == pytest.approx(35.736, abs=2e-3)
