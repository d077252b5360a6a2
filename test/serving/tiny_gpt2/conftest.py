"""One server of a tiny model with GPT-2's tokenizer, started with no flag."""

import pytest
import transformers
from support.checkpoints import tiny_gpt2
from support.harness import serve


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="package")
def server(model):
    with serve(model) as server:
        yield server


@pytest.fixture(scope="package")
def encode(model):
    return transformers.AutoTokenizer.from_pretrained(model).encode
