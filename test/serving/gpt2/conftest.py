"""One GPT-2 server, started with no flag, for every test in this folder."""

import pytest
import transformers
from support.harness import GPT2, serve


@pytest.fixture(scope="package")
def server():
    with serve(GPT2, cold=True) as server:
        yield server


@pytest.fixture(scope="package")
def encode():
    return transformers.AutoTokenizer.from_pretrained(GPT2).encode
