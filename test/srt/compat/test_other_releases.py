"""An install beside another SGLang release, or none: a trainer's, made with `--no-deps`."""

import importlib.metadata
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from support.harness import ROOT, child_env, first_on_path

NAMES_THE_RELEASES = "needs SGLang 0.5.23 or 1.0.1, and 0.5.16 is installed"
LOAD = "from sglang.srt.plugins import load_plugins; load_plugins()"


@pytest.fixture
def python(tmp_path):
    """Runs Python with an SGLang that calls itself 0.5.16."""
    (tmp_path / "sglang-0.5.16.dist-info").mkdir()
    (tmp_path / "sglang-0.5.16.dist-info/METADATA").write_text("Name: sglang\nVersion: 0.5.16\n")

    def run(code, *arguments, **env):
        env = child_env(PYTHONPATH=first_on_path(tmp_path), **env)
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


def test_the_plugin_warns_once_and_only_refuses_its_keys(python):
    run = python(f"""{LOAD}
import subprocess, sys, types
from sglang.srt.platforms import current_platform
from sglang.srt.plugins.hook_registry import HookRegistry
import sglang_ext

subprocess.run([sys.executable, "-c", "import sglang_ext.plugin as p; p.register()"], check=True)
hooked = sum("sglang_ext" in str(hooks) for hooks in HookRegistry._hooks.values())
print(hooked, type(current_platform).__module__.split(".")[0])
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
keys = {{"guidance_scale": 2}}
for custom, body in ({{"own": 1}}, {{"return_entropy": True}}), (keys, None), (None, keys):
    obj = GenerateReqInput(text="a", sampling_params=[{{"custom_params": custom}}])
    try:
        TokenizerManager.generate_request(None, obj, types.SimpleNamespace(_json=body))
        print("served")
    except ValueError as error:
        print(str(error).split()[0])
import asyncio
asyncio.run(sglang_ext.async_score(types.SimpleNamespace(generate_request=None), []))
""")
    warnings = [line for line in run.stderr.splitlines() if "The plugin is off" in line]
    assert len(warnings) == 1 and NAMES_THE_RELEASES in warnings[0]
    assert run.stdout.split() == ["1", "sglang", "served", "guidance_scale", "guidance_scale"]
    assert f"RuntimeError: sglang-ext {NAMES_THE_RELEASES}" in run.stderr


def test_requiring_it_stops_the_start(python):
    run = python(LOAD, SGLANG_EXT_REQUIRE="1")
    assert run.returncode == 1 and NAMES_THE_RELEASES in run.stderr


@pytest.mark.parametrize("arguments", [["score", f"{ROOT}/examples/sample.txt"], ["doctor"]])
def test_the_command_names_the_releases(python, arguments):
    run = python("from sglang_ext.cli import main; main()", *arguments)
    assert run.returncode == 1 and NAMES_THE_RELEASES in run.stderr


def needed_by(names):
    """These distributions, and all that they require."""
    found, todo = set(), list(names)
    while todo:
        distribution = importlib.metadata.distribution(todo.pop())
        if distribution.name not in found:
            found.add(distribution.name)
            required = map(Requirement, distribution.requires or ())
            todo += [r.name for r in required if not r.marker or r.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.parametrize(
    ("packages", "code"),
    [
        (
            ["torch", "triton", "numpy"],
            "from sglang_ext.srt.layers import fused_logprobs; import torch\n"
            "from sglang_ext.srt.layers.divergence import launchers\n"
            "from sglang_ext.srt.layers.logprobs.head import launchers\n"
            "from sglang_ext.srt.layers.logprobs.scan import launchers\n"
            "print(fused_logprobs(torch.ones(1, 2), torch.ones(1, 2), torch.tensor([0])).logprobs)",
        ),
        (
            ["httpx", "msgspec", "numpy", "pybase64"],
            "from sglang_ext import score\n"
            "try: score('no-scheme', [{'continuation': 'a'}])\n"
            "except ConnectionError as error: print(error)",
        ),
    ],
    ids=["kernels", "client"],
)
def test_a_part_runs_with_the_documented_packages_alone(packages, code):
    allowed = needed_by(packages) | {"sglang-ext"}
    owners = importlib.metadata.packages_distributions()
    absent = [name for name, its in owners.items() if not allowed.intersection(its)]
    assert {"sglang", "orjson", "pydantic"} <= set(absent)
    hide = f"import sys; sys.modules.update(dict.fromkeys(set({absent}) - set(sys.modules)))\n"
    output = subprocess.check_output([sys.executable, "-c", hide + code], text=True)
    assert output.startswith(("tensor([0.])", "cannot reach"))
