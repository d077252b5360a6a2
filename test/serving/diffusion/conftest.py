"""SGLang's SDAR class on a tiny checkpoint, and one server of it with a small KV pool."""

import pytest
from support.checkpoints import tiny_sdar
from support.harness import serve
from support.probes import TWINS


@pytest.fixture(scope="package")
def sdar(tmp_path_factory):
    return tiny_sdar(tmp_path_factory.mktemp("sdar"))


@pytest.fixture(scope="package")
def model(sdar):
    return sdar[1]


@pytest.fixture(scope="package")
def server(sdar):
    with serve(sdar[0], "--dllm-algorithm Remasking --max-total-tokens 240", TWINS) as server:
        yield server
        server.flush()
