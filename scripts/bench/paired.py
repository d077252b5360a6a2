"""What the benchmarks share: interleaved timing, and a table of figures beside their targets."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
Name = TypeVar("Name")


def interleaved_ms(
    variants: Mapping[Name, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[Name, float]:
    """Median milliseconds per call. Variants take turns, in alternating order, since clocks drift.

    A sample is `calls` calls in a row, up to the end of their work on the device.
    """
    samples: dict[Name, list[float]] = {name: [] for name in variants}
    for turn in range(rounds + 1):
        for name, run in list(variants.items())[:: -1 if turn % 2 else 1]:
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            torch.get_device_module(DEVICE).synchronize()
            samples[name].append((time.perf_counter() - start) * 1e3 / calls)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def row(*cells: object) -> None:
    """Print a line of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) and cell < 1e3 else cell for cell in cells)
    print("|", " | ".join(f"{t:.0f}" if isinstance(t, float) else str(t) for t in texts), "|")


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


class Targets:
    """Collects the figures that miss their targets."""

    def __init__(self) -> None:
        self.misses: list[str] = []
        device = torch.cuda.get_device_name() if GPU else "No GPU, so a tiny model on the CPU"
        print(f"{device}, torch {torch.__version__}")

    def at_most(self, name: str, value: float, limit: float) -> None:
        if not value <= limit:
            self.misses.append(f"{name}: {value:.4g}, above {limit:.4g}")

    def at_least(self, name: str, value: float, limit: float) -> None:
        if not value >= limit:
            self.misses.append(f"{name}: {value:.4g}, below {limit:.4g}")

    def finish(self) -> None:
        """Exit with an error if any target was missed."""
        if self.misses:
            raise SystemExit("\nMissed:\n" + "\n".join(self.misses))
        print("\nEvery target is met.")
