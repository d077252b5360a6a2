"""Paired timing: variants take turns, and a figure is the median over rounds, with its interval."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import quantile_test

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CONFIDENCE = 0.9

Run = Callable[[], float]  # does the whole job once, and returns its milliseconds
Times = dict[str, list[float]]
Usage = dict[str, list[float]]  # of one variant, such as "gc_ms" for each round


def in_turns(variants: Mapping[str, Run], rounds: int) -> Times:
    """Each variant runs once a round, and must be warm. The order reverses, since clocks drift."""
    times: Times = {name: [] for name in variants}
    for turn in range(rounds):
        for name in list(variants)[:: -1 if turn % 2 else 1]:
            times[name].append(round(variants[name](), 5))
    return times


def timed(function: Callable[[], object], calls: int = 1) -> Run:
    """A run of `calls` calls in this process, to the end of their work on the device, per call."""

    def run() -> float:
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    function()
    return run


class Figure(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Figure":
        """The interval assumes no distribution. Below five values it has no bounds."""
        low, high = quantile_test(values).confidence_interval(CONFIDENCE)
        return cls(float(np.median(values)), float(low), float(high))

    def __str__(self) -> str:
        digits = 2 if self.median < 10 else 0
        return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(*self, n=digits)


def ratio(times: Times, name: str, base: str) -> Figure:
    """Of two variants' whole runs, round by round."""
    return Figure.of(np.divide(times[name], times[base]))
