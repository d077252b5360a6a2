"""A request's settings, and the table in which a batch's settings go to the device."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.layers.device import to_device
from sglang_ext.srt.layers.logprobs.types import MAX_TEMPERATURE, MIN_TEMPERATURE

STRATEGIES = ("sequential", "low_confidence_static", "low_confidence_dynamic", "entropy_bounded")
SEQUENTIAL, STATIC, DYNAMIC, ENTROPY_BOUNDED = range(len(STRATEGIES))

# The columns of the table. All are float32, except that the last two hold the seed's 64 bits.
STRATEGY, STEPS, THRESHOLD, FACTOR, TOP_K, TOP_P, SEED = range(7)
WORDS = 8
_ROW = struct.Struct("=6fq")


class Settings(NamedTuple):
    """How one request draws its tokens, and which of them a step fixes."""

    strategy: str
    steps: int
    dynamic_threshold: float
    eb_threshold: float
    temperature: float  # above 0
    top_k: int  # 1 is greedy; 0, or the vocabulary's size or more, is off
    top_p: float  # 1 is off
    seed: int  # any int64


IDLE = Settings("sequential", 1, 1.0, 0.0, 1.0, 1, 1.0, 0)  # where no tokens are wanted


def upload(settings: Sequence[Settings], device: torch.device) -> Tensor:
    """Return the table [B, WORDS], sent in one copy that the host does not wait for."""
    rows = bytearray().join(map(_row, settings))
    return to_device(np.frombuffer(rows, np.float32).reshape(-1, WORDS), device)


def _row(request: Settings) -> bytes:
    strategy = STRATEGIES.index(request.strategy)
    threshold = request.eb_threshold if strategy == ENTROPY_BOUNDED else request.dynamic_threshold
    temperature, top_p = (1.0, 1.0) if request.top_k == 1 else (request.temperature, request.top_p)
    return _ROW.pack(
        strategy,
        request.steps,
        min(max(threshold, -1e30), 1e30),
        1 / min(max(temperature, MIN_TEMPERATURE), MAX_TEMPERATURE),
        request.top_k if 0 < request.top_k < 1e30 else 1e30,
        top_p,
        request.seed,
    )
