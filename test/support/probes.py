"""Reading what `probed_server` reports."""

import json
import re

from support.harness import GPU

# On the CPU, the twins are all that runs.
TWINS = {"PROBE": "twins"} if GPU else {}
DENOISING = TWINS or {"PROBE": "ahead"}


def reports(server, name):
    """Those since the server became ready, and so not its warm-up's."""
    lines = re.findall(r"^PROBE (\{.*?\})", server.log().partition("ready to roll")[2], re.M)
    return [report for report in map(json.loads, lines) if report["name"] == name]


def check_twins(server, *names):
    """Each kernel has served, and has agreed with its twin on the same tensors."""
    for name in names if GPU else ():
        seen = reports(server, name)
        rows, differing = (sum(report[key] for report in seen) for key in ("rows", "differing"))
        gap = max(report["gap"] for report in seen)
        print(f"{name}: {rows} rows, largest gap {gap:.2g}, {differing} integers differ")
        # These two sum in another order than their twins, which may swap two nearly equal values.
        assert gap <= 1e-4 and differing <= (rows // 100 if name in ("head", "remasking") else 0)
