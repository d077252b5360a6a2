"""One denoising step for a whole batch, each request under its own settings."""

from types import ModuleType

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels
from sglang_ext.srt.layers.remasking import reference


class Unmasker:
    """Fixes tokens in the blocks of one batch of requests. On a GPU it makes no host sync.

    Filters never part equal logits. Top-k keeps a token while fewer than k are strictly likelier,
    and top-p while the strictly likelier ones hold less than p of what top-k kept. Greedy ties go
    to the lowest id. NaN counts as minus infinity, and a row with nothing else gives the lowest id
    that is not the mask's, with a logprob of minus infinity.
    """

    def __init__(self, table: Tensor, mask_id: int) -> None:
        """`table` holds the settings of each block, as `settings.upload` makes it."""
        self._requests, self._mask_id = len(table), mask_id
        self._table, self._backend = table, _backend(table.device)

    def __call__(
        self, logits: Tensor, tokens: Tensor, masked: Tensor, steps: Tensor, positions: Tensor
    ) -> Tensor:
        """Fix some `masked` positions of `tokens`, both [B, L], from `logits` [B * L, V].

        `steps` [B] counts from 0 within each block, and `positions` [B, L] are absolute. Writes
        `tokens` in place, and returns int32 [B, L, 2]: the token that this call fixed, or -1, and
        the bits of its float32 logprob.
        """
        if (
            tokens.shape != masked.shape
            or tokens.dtype != torch.int64
            or not tokens.is_contiguous()
        ):
            raise ValueError("tokens must be contiguous int64, of the shape of masked")
        if not self._requests:
            return tokens.new_empty(*tokens.shape, 2, dtype=torch.int32)
        masked, steps = masked.bool().contiguous(), steps.long().contiguous()
        draws = self.draw(logits, masked, steps, positions)
        return self._backend.fix(draws, tokens, masked, steps, self._table)

    def draw(self, logits: Tensor, masked: Tensor, steps: Tensor, positions: Tensor) -> Tensor:
        """Return float32 [B, L, 4]: token, logprob, confidence and entropy, where `masked`."""
        shape = self._requests, masked.shape[1]
        if not (masked.shape == positions.shape == shape and steps.shape == shape[:1]):
            raise ValueError(f"masked and positions must be {shape}, and steps {shape[:1]}")
        if logits.shape[0] != masked.numel() or logits.stride(1) != 1:
            raise ValueError(f"logits must be {masked.numel()} rows with a column stride of 1")
        inputs = (part.contiguous() for part in (masked.bool(), steps.long(), positions.long()))
        return self._backend.draw(logits, *inputs, self._table, self._mask_id)


def _backend(device: torch.device) -> ModuleType:
    if not has_kernels(device):
        return reference
    from sglang_ext.srt.layers.remasking import launchers

    return launchers
