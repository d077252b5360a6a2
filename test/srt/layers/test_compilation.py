"""The kernels under Triton's compiler, which refuses much that its interpreter lets pass."""

import re

import pytest
from support.harness import ROOT, run_program

SOURCES = "".join(path.read_text() for path in ROOT.glob("sglang_ext/srt/layers/**/*kernels.py"))


@pytest.mark.parametrize("arguments", ["H200", "L40S --softcap --dtype float16"])
def test_every_kernel_compiles_in_the_warm_up_and_fits_the_card(arguments):
    report = run_program("scripts/compile_kernels.py", arguments)
    compiled = set(re.findall(r"^\| ([a-z_]+) \|", report, re.MULTILINE))
    kernels = {
        name
        for name, body in re.findall(r"^def (\w+)\((.*?)(?=^@|\Z)", SOURCES, re.M | re.S)
        if "tl.program_id" in body and not re.search(rf"(?<!def )\b{name}\(", SOURCES)
    }
    assert compiled == kernels
    assert "No kernel compiles after the warm-up." in report
