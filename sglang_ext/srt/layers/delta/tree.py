"""The order in which a recurrent layer walks a tree of sequences that is written depth first.

The tree is cut into segments without a fork. Each is one job, which starts from a saved state. A
state takes megabytes, so only one fork in each band of depths saves its own. A job below any other
fork reads the few tokens since that saved state again.
"""

import numpy as np
import torch

from sglang_ext.srt.layers.device import to_device

# Loading a state costs about as much as reading this many tokens again.
_BAND = 32


class Tree:
    """`depths` has each token's position in its sequences. At most `most_states` are saved."""

    def __init__(
        self, depths: np.ndarray, conv_width: int, most_states: int, device: torch.device
    ) -> None:
        count = len(depths)
        keys = np.sort(depths.astype(np.int64) * count + np.arange(count))

        def ancestors(tokens: np.ndarray, depth: np.ndarray) -> np.ndarray:
            """Depth first, that is the last token up to here with this depth."""
            return keys[keys.searchsorted(depth * count + tokens, "right") - 1] % count

        parents = np.r_[np.where(depths > 0, ancestors(np.arange(count), depths - 1), -1), -1]
        history = [np.arange(count)]
        while len(history) < conv_width:
            history.insert(0, parents[history[0]])

        starts = np.flatnonzero(np.diff(depths, prepend=0) != 1)
        forks = parents[starts[depths[starts] > 0]]
        starts = np.union1d(starts, forks + 1)
        lasts = np.r_[starts[1:], count] - 1
        first, stop, is_fork, band = depths[starts], depths[lasts] + 1, np.isin(lasts, forks), _BAND
        while (saves := is_fork & (stop // band > first // band)).sum() > most_states:
            band *= 2
        is_root = first < band
        sources = starts.searchsorted(ancestors(starts, first // band * band - 1), "right") - 1
        levels = np.zeros(len(starts), np.int64)
        while (levels != (deeper := np.where(is_root, 0, levels[sources] + 1))).any():
            levels = deeper

        lengths = stop - np.where(is_root, 0, stop[sources])
        ends = lengths.cumsum()
        rows = ancestors(lasts.repeat(lengths), np.arange(ends[-1]) + (stop - ends).repeat(lengths))
        slots = np.where(saves, saves.cumsum() - 1, -1)
        jobs = np.c_[ends - lengths, ends, starts, np.where(is_root, -1, slots[sources]), slots]

        self.states = int(saves.sum())
        # A job is a span of `rows`, its first own token, and the slots that it loads and saves.
        # Long jobs start first, so that a level ends soonest.
        self.host_jobs = jobs[np.lexsort([-lengths, levels])]
        self.levels: list[int] = np.bincount(levels).tolist()  # how many jobs each has
        parts = np.concatenate(history), rows, self.host_jobs.ravel()
        joined = to_device(np.concatenate(parts, dtype=np.int32), device)
        flat, self.rows, self.jobs = joined.split([len(part) for part in parts])
        self.history = flat.view(conv_width, count)  # each token's last ones, or -1, oldest first
