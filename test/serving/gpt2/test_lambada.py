"""The docs' figures for LAMBADA."""

import os
import re
from pathlib import Path

import pytest
from support.harness import run_program

LAMBADA = Path(
    os.environ.get("LAMBADA", Path(__file__).parents[4] / "shared/data/lambada_test.jsonl")
)


@pytest.mark.skipif(not LAMBADA.exists(), reason="set LAMBADA to the path of lambada_test.jsonl")
def test_lambada(server):
    output = run_program("scripts/bench/lambada.py", f"{LAMBADA} --url {server.url} --passages 200")
    plain, guided = re.findall(r"(\d+) of 200, .* perplexity (\S+)", output)
    assert (plain[0], guided[0]) == ("74", "94")
    assert float(plain[1]) == pytest.approx(35.736, abs=2e-3)
