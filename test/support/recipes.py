"""The docs' recipes, run as they stand."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from string import Template

from support.harness import ROOT, output_of


def follow(page, heading, url, prelude="", cold=False):
    """Run a section's blocks in a folder that has the examples. Each must print what it says."""
    shutil.copytree(ROOT / "examples", "examples")
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    printed, section = "", section.replace("http://localhost:30000", url)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "text":
            assert printed == code
        elif language == "jinja":
            assert code in [path.read_text() for path in Path("examples").glob("*.jinja")]
        elif "#SBATCH" in code:
            for task in range(2):
                array = {"SLURM_ARRAY_TASK_ID": task, "SLURM_ARRAY_TASK_COUNT": 2}
                line = Template(code.replace("\\\n", "")).substitute(array)
                name, *arguments = shlex.split(line, comments=True)
                output_of(Path(sys.executable).with_name(name), *arguments, starts=1)
        elif language == "sh":
            name, *arguments = shlex.split(code.replace("\\\n", ""))
            printed = output_of(Path(sys.executable).with_name(name), *arguments, cold=True)
        else:
            Path("recipe.py").write_text(prelude + code)
            printed = output_of("recipe.py", **{"cold": True} if cold else {})
    return printed
