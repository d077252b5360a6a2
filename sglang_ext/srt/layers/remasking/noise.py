"""The randomness of a draw: a hash of the seed, the position and the step, and of nothing else.

Token i lies in lane `i % LANES`. A draw is two races, first among the lanes and then among the
winner's tokens. Each entrant's weight is divided by its own exponential variate and the largest
wins, which picks in proportion to weight. Unlike a search along cumulative sums, a race seldom
changes its winner when the logits are rounded differently.
"""

import torch
from torch import Tensor

LANES = 2048
# SplitMix64's increment and its two multipliers, as signed integers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
FIRST = 0xBF58476D1CE4E5B9 - 2**64
SECOND = 0x94D049BB133111EB - 2**64


def hashed(key: Tensor, counter: Tensor) -> Tensor:
    """Return a new int64 key for each counter. The masks make the shifts unsigned."""
    bits = key + (counter + 1) * STRIDE
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * FIRST
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * SECOND
    return bits ^ ((bits >> 31) & (2**33 - 1))


def race(weights: Tensor, keys: Tensor, first: int) -> Tensor:
    """Return the winner [N] of each row of `weights` [N, n]. Entrants count from `first`."""
    entrants = first + torch.arange(weights.shape[1], device=weights.device)
    uniform = ((hashed(keys[:, None], entrants) & (2**23 - 1)).float() + 0.5) * 2**-23
    return (weights / -uniform.log()).argmax(1)
