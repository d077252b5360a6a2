"""One server of the tiny model, under no pressure. Its tests set another server beside it."""

import pytest
from support.harness import serve


@pytest.fixture(scope="package")
def server(tiny):
    with serve(tiny, "--reasoning-parser qwen3") as server:
        yield server
