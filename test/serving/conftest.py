import pytest
from support.checkpoints import tiny_llama

from sglang_ext.cli import main


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def run(server, tmp_path, monkeypatch, capfd):
    """The command in this process and in `tmp_path`. It gives what went to standard error."""
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0):
        code = 0
        try:
            url = [] if "--url" in arguments else ["--url", server.url]
            main(["score", *url, *arguments.split()])
        except SystemExit as stop:
            code = stop.code
        messages = capfd.readouterr().err
        assert code == status, messages
        return messages

    return run
