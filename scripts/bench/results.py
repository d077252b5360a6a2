"""A benchmark's results, as data: `docs/data/NAME.jsonl` holds a line for each case."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bench.paired import GPU, Figure, Times, Usage, ratio

DATA = Path(__file__).parents[2] / "docs" / "data"
BASELINE = ", baseline"  # ends the name of a variant that another checkout ran
Case = dict[str, Any]


def parser(description: str, rounds: int | None = None) -> argparse.ArgumentParser:
    """Return a parser with the options that all benchmarks share."""
    made = argparse.ArgumentParser(description=description)
    if rounds:
        made.add_argument("--rounds", type=int, default=rounds, help="(default: %(default)s)")
    made.add_argument("--data", type=Path, metavar="FOLDER", help="store the runs, as in docs/data")
    return made


def load(name: str, folder: Path = DATA) -> list[Case]:
    path = folder / f"{name}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


class Results:
    """Prints and stores each case. The block that it opens fails at its end if a check did."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name, self.folder = name, folder
        self.failures: list[str] = []
        self.setting = {"device": torch.cuda.get_device_name() if GPU else "CPU"}
        self.setting |= {package: version(package) for package in ("torch", "triton")}

    def add(
        self, case: Case, times: Times, usage: dict[str, Usage] | None = None, **facts: object
    ) -> None:
        """The first variant is the floor. A new run of a case replaces the stored one."""
        print(f"\n{self.name}: {case}", *(f"\n  {name}: {fact}" for name, fact in facts.items()))
        for name, runs in times.items():
            over_floor = ratio(times, name, next(iter(times)))
            used = (usage or {}).get(name, {}).items()
            most = (f"{kind} up to {max(values):.0f}" for kind, values in used)
            print(f"  {name}: {Figure.of(runs).median:.4g} ms, {over_floor} x", *most, sep=", ")
        if self.folder is not None:
            facts |= {"usage": usage} if usage else {}
            kept = [old for old in load(self.name, self.folder) if old["case"] != case]
            new = {"case": case, "setting": self.setting, "facts": facts, "ms": times}
            self.folder.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps(line) + "\n" for line in [*kept, new])
            (self.folder / f"{self.name}.jsonl").write_text("".join(lines))

    def check(self, what: str, value: float, least: float = 0, most: float = float("inf")) -> None:
        """For results that must agree. Times have no limits, since they depend on the machine."""
        if not least <= value <= most:
            self.failures.append(f"{what}: {value} is not between {least} and {most}")
            print(self.failures[-1])

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.failures and not error:
            raise SystemExit("\n".join(["These checks failed:", *self.failures]))
