"""Programs that start SGLang themselves: installs outside the checkout, and an embedded server."""

import json
import re
import subprocess
import sys

import pytest
from support.checkpoints import TINY_VOCAB
from support.harness import (
    COMMAND,
    ROOT,
    TOLERANCE,
    first_on_path,
    output_of,
    run_program,
    run_python,
)
from support.scored import check_arrays, reference

from sglang_ext.srt import compat

PIP = sys.executable, "-m", "pip", "--quiet"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def installed(source, folder):
    """The command of a copy in `folder`, and the variables under which it hides the checkout."""
    site = folder / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, source], check=True)
    env, where = {"PYTHONPATH": first_on_path(site)}, "import sglang_ext as s; print(s.__file__)"
    assert output_of("-c", where, env=env, cold=True).startswith(str(site))
    return site / "bin/sglang-ext", env


def test_a_wheel_scores(tiny, tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    command, env = installed(next(tmp_path.glob("*.whl")), tmp_path)
    item = json.dumps({"context": [5, 6], "continuation": [7, TINY_VOCAB - 1]})
    flags = ["--dtype", "float32", "-", "--disable-radix-cache", "--context-length=64", "--tp", "1"]
    arguments = "score", "--model", tiny, *flags, "--html", "page.html"
    result = json.loads(output_of(command, *arguments, stdin=item, env=env, cold=True, starts=1))
    ids = result["continuation"]
    check_arrays(result["score"], reference(tiny, [5, 6], ids), ids, 5)
    assert "Model: " + tiny in (tmp_path / "page.html").read_text()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_an_install_from_git_passes_the_doctor(tmp_path):
    command, env = installed(f"git+{ROOT.as_uri()}", tmp_path)
    report = output_of(command, "doctor", env=env, cold=True)
    for line in f"sglang: {compat.installed()}", "device: ", "Scheduler.run_batch":
        assert line in report


def test_the_doctor_tries_a_model(tiny):
    assert "head: fused" in output_of(COMMAND, "doctor", "--model", tiny, starts=1)


def test_sglangs_flags_reach_it_and_its_log_shows_on_failure(tiny):
    run = run_python(COMMAND, "score", "--model", tiny, "--load-format", "pt", stdin="a", starts=1)
    assert run.returncode != 0 and run.stdout == "" and "Traceback" in run.stderr
    assert "Cannot find any model weights" in run.stderr


def test_the_rollouts_example(tiny):
    output = run_program("examples/rollouts.py", f"--model {tiny}", cold=False, starts=1)
    inside, over_http, unscaled = map(float, re.findall(r"at most (\S+) nats", output))
    assert max(inside, over_http) <= TOLERANCE < unscaled
