"""The time of a job in an Engine, on a host whose speed comes and goes.

A small model is bound by its scheduler's thread. On a shared host, that thread loses up to half of
its speed for tenths of a second, so hardly any run is undisturbed from end to end. But every run of
a job launches the same batches, and each short stretch of them is undisturbed in some run.
"""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MOST_MARKS = 1 << 14
_STRETCHES = 64


class Stopwatch:
    """Marks in memory that an Engine's process shares with its scheduler."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._marks, self._count = spawn.RawArray("d", _MOST_MARKS), spawn.RawValue("q")

    def start(self) -> None:
        self._count.value = 0
        self._mark()

    def marking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._mark()
            return function(*args, **kwargs)

        return marked

    def stop(self) -> np.ndarray:
        """Milliseconds at the start, at each marked call, and now."""
        self._mark()
        return np.array(self._marks[: self._count.value]) * 1e3

    def _mark(self) -> None:
        self._marks[self._count.value] = time.monotonic()
        self._count.value += 1


class Times(NamedTuple):
    """Milliseconds from a job's call to its reply."""

    undisturbed: float  # the sum, over the job's stretches, of each one's least time in any round
    rounds: np.ndarray

    @classmethod
    def of(cls, runs: list[np.ndarray]) -> "Times":
        length = statistics.mode(map(len, runs))
        assert length > 2, "the scheduler marked no launch"
        alike = np.array([marks for marks in runs if len(marks) == length])
        # What comes before the first launch, and after the last, is a stretch of its own.
        edges = np.unique([0, *np.linspace(1, length - 2, _STRETCHES).astype(int), length - 1])
        least = np.diff(alike[:, edges]).min(0)
        return cls(float(least.sum()), np.array([marks[-1] - marks[0] for marks in runs]))

    @classmethod
    def mean(cls, jobs: list["Times"]) -> "Times":
        """Over several jobs, with the rounds of them all."""
        rounds = np.concatenate([job.rounds for job in jobs])
        return cls(statistics.fmean(job.undisturbed for job in jobs), rounds)

    def over(self, other: "Times") -> float:
        return self.undisturbed / other.undisturbed

    def spread_over(self, other: "Times") -> str:
        """The same ratio for whole runs, round by round: its median and its quartiles."""
        quartiles = np.percentile(self.rounds / other.rounds, [50, 25, 75])
        return "{:.2f} ({:.2f} to {:.2f})".format(*quartiles)
