"""The soak, the doctor and the `openai` example, against a running server."""

import re

import pytest
from support.harness import run_program

from sglang_ext.cli import main

pytestmark = pytest.mark.each_release


def test_a_short_soak(server):
    output = run_program(
        "scripts/soak.py", f"--url {server.url} --api-key admin --requests 240 --distinct 60"
    )
    assert "KV slots in use at the end: 0 of 320" in output and "Every check holds" in output


def test_the_doctor_reports_on_a_server(server, capsys):
    main(["doctor", "--url", server.url])
    report = capsys.readouterr().out
    assert "has the plugin\n" in report and "head: fused" in report and "guidance: served" in report


def test_the_openai_example(server):
    output = run_program("examples/openai_client.py", f"--url {server.url}")
    plain, guided = re.findall(r"after 9 reasoning tokens: (.+)", output)
    assert plain != guided
