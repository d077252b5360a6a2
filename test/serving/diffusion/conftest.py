"""SGLang's SDAR class on a tiny checkpoint, and one server of it with a small KV pool."""

import pytest
from support.checkpoints import tiny_sdar
from support.denoised import Model
from support.harness import serve
from support.probes import DENOISING


@pytest.fixture(scope="package")
def sdar(tmp_path_factory):
    return tiny_sdar(tmp_path_factory.mktemp("sdar"))


@pytest.fixture(scope="package")
def model(sdar):
    return Model(sdar[1])


@pytest.fixture(scope="package")
def server(sdar):
    flags = "--dllm-algorithm Remasking --max-total-tokens 240 --admin-api-key admin"
    with serve(sdar[0], flags, DENOISING) as server:
        yield server
        server.flush()
