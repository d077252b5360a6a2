"""A benchmark's results, as data: `docs/data/NAME.jsonl` holds a line for each case."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bench.paired import GPU, Figure, Times, ratio

DATA = Path(__file__).parents[2] / "docs" / "data"
Case = dict[str, Any]


def add_options(parser: argparse.ArgumentParser, rounds: int | None = None) -> None:
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds, help="(default: %(default)s)")
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="write the runs here, such as docs/data"
    )


def load(name: str, folder: Path = DATA) -> list[Case]:
    path = folder / f"{name}.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


class Results:
    """Prints and stores each case, and collects the targets that are missed."""

    def __init__(self, name: str, folder: Path | None) -> None:
        self.name, self.folder = name, folder
        self.misses: list[str] = []
        self.setting = {"device": torch.cuda.get_device_name() if GPU else "CPU"}
        self.setting |= {package: version(package) for package in ("torch", "triton")}

    def add(self, case: Case, times: Times, **facts: object) -> None:
        """The first variant is the floor. A new run of a case replaces the stored one."""
        print(f"\n{self.name}: {case}", *(f"\n  {name}: {fact}" for name, fact in facts.items()))
        for name, runs in times.items():
            over_floor = ratio(times, name, next(iter(times)))
            print(f"  {name}: {Figure.of(runs).median:.4g} ms, {over_floor} x")
        if self.folder is not None:
            kept = [old for old in load(self.name, self.folder) if old["case"] != case]
            new = {"case": case, "setting": self.setting, "facts": facts, "ms": times}
            self.folder.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps(line) + "\n" for line in [*kept, new])
            (self.folder / f"{self.name}.jsonl").write_text("".join(lines))

    def at_most(self, name: str, value: float | Figure, limit: float) -> None:
        """A figure misses only if all of its interval does."""
        if isinstance(value, Figure) and value.median > limit and not value.low > limit:
            print(f"  {name}: {value} is above {limit}, within the noise")
        elif not (value.median if isinstance(value, Figure) else value) <= limit:
            self.misses.append(f"{name}: {value}, above {limit}")

    def at_least(self, name: str, value: float, limit: float) -> None:
        if not value >= limit:
            self.misses.append(f"{name}: {value}, below {limit}")

    def finish(self) -> None:
        if self.misses:
            raise SystemExit("\nMissed:\n" + "\n".join(self.misses))
        print("\nEvery check holds.")
