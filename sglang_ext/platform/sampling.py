"""Sampling helpers that SGLang has only as accelerator kernels."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def keep_top_k(probs: Tensor, top_ks: Tensor) -> Tensor:
    """Renormalise each row of `probs` [N, V] over its k likeliest tokens."""
    ranked, order = probs.sort(descending=True, stable=True)
    return _keep(ranked, order, torch.arange(probs.shape[1]) < top_ks[:, None])


def keep_top_p(probs: Tensor, top_ps: Tensor) -> Tensor:
    """Renormalise each row over the fewest tokens whose probability reaches its p."""
    ranked, order = probs.sort(descending=True, stable=True)
    kept = (ranked.cumsum(1) - ranked < top_ps[:, None]) | (top_ps[:, None] >= 1)
    return _keep(ranked, order, kept)


def _keep(ranked: Tensor, order: Tensor, kept: Tensor) -> Tensor:
    ranked = ranked * kept
    return torch.empty_like(ranked).scatter_(1, order, ranked / ranked.sum(1, keepdim=True))


def hash_positions(
    original: object, seed: Tensor, positions: Tensor, col_indices: Tensor
) -> Tensor:
    """Return uniform 32-bit words [rows, columns] from each row's seed and position alone."""
    width = int(col_indices.max()) + 1
    keys = torch.stack([seed.long(), positions.long()], 1).numpy().view(np.uint64)
    rows = [np.random.default_rng(key).integers(2**32, size=width, dtype=np.uint32) for key in keys]
    return torch.from_numpy(np.stack(rows)[:, col_indices.numpy()])


def skip_batch_invariance(original: object, runner: Any) -> None:
    if runner.server_args.enable_deterministic_inference:
        logger.warning(
            "On a plain CPU, deterministic inference repeats a seed's draws, but has no "
            "batch-invariant kernels: logits may differ between batches by rounding."
        )
