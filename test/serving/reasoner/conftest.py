"""One server of a tiny reasoning model with a SentencePiece tokenizer, for this folder's tests."""

import pytest
import transformers
from support.checkpoints import tiny_reasoner
from support.harness import serve


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny_reasoner(tmp_path_factory.mktemp("reasoner"))


@pytest.fixture(scope="package")
def tokenizer(model):
    return transformers.PreTrainedTokenizerFast.from_pretrained(model)


@pytest.fixture(scope="package")
def server(model):
    """The model goes by its path, which is the name that an update of its weights restores."""
    flags = "--reasoning-parser qwen3 --admin-api-key admin"
    with serve(model, f"{flags} --max-queued-requests 32 --chunked-prefill-size 256") as server:
        yield server
