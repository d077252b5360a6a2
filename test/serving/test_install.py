"""Programs that start SGLang themselves: installs outside the checkout, and an embedded server."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import TINY_VOCAB
from support.harness import ROOT, TOLERANCE, child_env, first_on_path, run_program
from support.scored import check_arrays, reference

from sglang_ext.srt import compat

PIP = sys.executable, "-m", "pip", "--quiet"


def installed(source, folder):
    """The command, run in `folder` from a copy that hides the checkout's."""
    site = folder / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--target", site, source], check=True)
    options = {"cwd": folder, "env": child_env(PYTHONPATH=first_on_path(site)), "text": True}
    where = "import sglang_ext; print(sglang_ext.__file__)"
    assert subprocess.check_output([sys.executable, "-c", where], **options).startswith(str(site))
    return lambda *arguments, **more: subprocess.check_output(
        [site / "bin/sglang-ext", *arguments], **options, **more
    )


def test_a_wheel_scores(tiny, tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    command = installed(next(tmp_path.glob("*.whl")), tmp_path)
    item = json.dumps({"context": [5, 6], "continuation": [7, TINY_VOCAB - 1]})
    flags = ["--dtype", "float32", "-", "--disable-radix-cache", "--context-length=64", "--tp", "1"]
    result = json.loads(
        command("score", "--model", tiny, *flags, "--html", "page.html", input=item)
    )
    ids = result["continuation"]
    check_arrays(result["score"], reference(tiny, [5, 6], ids), ids, 5)
    assert "Model: " + tiny in (tmp_path / "page.html").read_text()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_an_install_from_git_passes_the_doctor(tiny, tmp_path):
    report = installed(f"git+{ROOT.as_uri()}", tmp_path)("doctor", "--model", tiny)
    for line in f"sglang: {compat.installed()}", "device: ", "Scheduler.run_batch", "head: fused":
        assert line in report


def test_sglangs_flags_reach_it_and_its_log_shows_on_failure(tiny):
    command = [Path(sys.executable).with_name("sglang-ext"), "score", "--model", tiny]
    run = subprocess.run(
        [*command, "--load-format", "pt"],
        input="a",
        env=child_env(),
        capture_output=True,
        text=True,
    )
    assert run.returncode != 0 and run.stdout == "" and "Traceback" in run.stderr
    assert "Cannot find any model weights" in run.stderr


def test_the_rollouts_example(tiny):
    output = run_program("examples/rollouts.py", f"--model {tiny}")
    inside, over_http, unscaled = map(float, re.findall(r"at most (\S+) nats", output))
    assert max(inside, over_http) <= TOLERANCE < unscaled
