"""One server of the tiny model, under every kind of pressure, for each test in this folder."""

import pytest
from support.harness import RETRACT, STOCK, serve


@pytest.fixture(scope="package")
def server(tiny):
    flags = "--max-total-tokens 320 --max-running-requests 7 --chunked-prefill-size 16"
    flags += " --prefill-decode-interval 2 --reasoning-parser qwen3 --admin-api-key admin"
    flags += " --enable-custom-logit-processor"
    with serve(tiny, flags, RETRACT) as server:
        yield server
        server.flush()


@pytest.fixture(scope="package")
def stock(tiny):
    """SGLang with none of our features, for the tests that compare replies."""
    with serve(tiny, "--reasoning-parser qwen3", STOCK) as server:
        yield server
