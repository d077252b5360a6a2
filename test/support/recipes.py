"""The docs' recipes, run as they stand."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support.harness import ROOT, child_env


def follow(page, heading, url, prelude=""):
    """Run a section's blocks in a folder that has the examples. Each must print what it says."""
    shutil.copytree(ROOT / "examples", "examples")
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    printed, section = "", section.replace("http://localhost:30000", url)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "text":
            assert printed == code
            continue
        command = [sys.executable, "-c", prelude + code]
        if language == "sh":
            name, *arguments = shlex.split(code.replace("\\\n", ""))
            command = [Path(sys.executable).with_name(name), *arguments]
        printed = subprocess.check_output(command, env=child_env(), text=True)
    return printed
