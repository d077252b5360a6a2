"""The fused head on the GPU: exact top-k at matmul speed, without storing logits.

A row's k best tokens lie in the k vocabulary groups with the highest maxima, whatever the data.
So one sweep of the matmul keeps only softmax sums and a maximum per group; each row picks its k
best groups; those (row, group) pairs are multiplied again; and the top k are taken from them.

Multiplying again gathers a hidden row for each wanted id. Where very many are wanted, the sweep
stores the logits of a few hundred rows at a time instead.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import ceil_div
from sglang_ext.srt.layers.logprobs.head import kernels, operands
from sglang_ext.srt.layers.logprobs.head.operands import SPLITS
from sglang_ext.srt.layers.logprobs.select_kernels import SORT_SLACK
from sglang_ext.srt.layers.logprobs.types import SHORT_K, Head, Side, Summary, Wanted
from sglang_ext.srt.layers.softmax_kernels import LIVE

_MAX_ROWS = 8192
_SCRATCH_BYTES, _STORING_BYTES = 240 << 20, 480 << 20
_GROUP = 64
# Rows per program that shares a group's second matmul.
_HELPER_ROWS = 1024

# Launch settings, tuned on an H200.
_AT = {"BLOCK": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
_FINISH = {"BLOCK": 128, "num_warps": 1}
_RECOMPUTE = {"BLOCK_M": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
_SHORT_SORT = {"BLOCK": 256, "TILE": 16, "num_warps": 1}
_LONG_SORT = {"BLOCK": 512, "TILE": 32, "num_warps": 4}
_STORED_SORT = {"num_warps": 16}


def storing_rows(vocab_size: int, width: int, top_k: int, candidates: int) -> int:
    """Return how many rows' logits to store at a time, or 0 where storing does not pay."""
    if top_k + candidates <= max(160, 384 * 1024 // width):
        return 0
    words = vocab_size + 256 + _stored_scratch(vocab_size + 256, top_k) + 5 * SPLITS + 4 * top_k
    return min(_MAX_ROWS, _STORING_BYTES // (4 * words + 24 * candidates) // 128 * 128)


def _stored_scratch(padded: int, top_k: int) -> int:
    return ceil_div(padded // _GROUP + top_k * (_GROUP + 1) + _sort_size(top_k), 16) * 16


def _sort_size(top_k: int) -> int:
    return 512 if top_k <= 256 else 2048


def chunk_rows(vocab_size: int, top_k: int) -> int:
    """Return the most rows whose scratch memory fits the budget, as a power of two."""
    groups = ceil_div(vocab_size, _GROUP)
    finalists = min(top_k, groups) * _GROUP
    words = max(groups, finalists) + groups + 6 * top_k + 5 * SPLITS
    fitting = max(1, _SCRATCH_BYTES // (4 * words))
    return min(_MAX_ROWS, 1 << fitting.bit_length() - 1)


def prepare(head: Head, stores: bool) -> Callable[[Tensor, Tensor], "HeadLogits"]:
    """Return a function from hidden rows and their inverse temperatures to `HeadLogits`."""
    head, dtype = operands.dense_head(head), head.weight.dtype
    return lambda x, factor: HeadLogits(Side.of(operands.as_terms(x, dtype), head, factor), stores)


@dataclass
class HeadLogits:
    """The logits of some rows under a head, computed when they are needed."""

    side: Side
    stores: bool
    stored: Tensor | None = None  # once it is summarized

    @property
    def factor(self) -> Tensor:
        return self.side.factor

    def at(self, ids: Tensor) -> Tensor:
        hidden, head, _ = self.side
        if self.stored is not None:
            known = ids.clamp(0, len(head.weight) - 1)
            found = self.stored.gather(1, known)
            return found.masked_fill_((known != ids) | (found < LIVE.value), -torch.inf)
        rows, per_row = ids.shape
        out = self._empty(torch.float32, rows, per_row)
        kernels.logits_at[(ceil_div(rows * per_row, _AT["BLOCK"]),)](
            hidden, head.weight, *operands.activation(head), ids, out,
            rows, len(head.weight), per_row, *ids.stride(),
            **operands.widths(self.side), **_AT,
        )  # fmt: skip
        return out

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        hidden, head, _ = self.side
        rows, weight, k = len(hidden), head.weight, wanted.top_k
        processors, tiling = operands.tiling(hidden.device)
        block_m, block_n = tiling["BLOCK_M"], tiling["BLOCK_N"]
        row_blocks, tiles = ceil_div(rows, block_m), ceil_div(len(weight), block_n)
        splits = operands.balanced_splits(row_blocks, tiles, processors)
        groups = ceil_div(len(weight), _GROUP)
        stride, picks = ceil_div(groups, 16) * 16, min(k, groups)

        partials = self._empty(torch.float32, rows, 5, SPLITS)
        if self.stores:
            self.stored = self._empty(torch.float32, rows, tiles * block_n)
            stride = _stored_scratch(tiles * block_n, k)
        # The maxima are dead once the groups are picked, so the finalists take their place.
        words = max(stride, picks * _GROUP)
        scratch = self._empty(torch.float32, rows, words) if k or self.stores else None
        kernels.sweep_vocabulary[(row_blocks * splits,)](
            *operands.arguments(tiling, self.side), self.factor, target_logits,
            partials, scratch, self.stored, rows, len(weight), splits, stride,
            EXTRAS=wanted.entropy or wanted.ranks or self.stores,  # one variant that stores
            GROUP=_GROUP, SPLITS=SPLITS, **operands.settings(tiling, self.side),
        )  # fmt: skip

        floats, integers = self._empty(torch.float32, 3, rows), self._empty(torch.int32, 2, rows)
        maxima = picked = counters = buckets = None
        if k and not self.stores:
            maxima = scratch
            picked = self._empty(torch.int32, rows, picks)
            counters = self._empty(torch.int32, groups, kernels.COUNTER_STRIDE.value).zero_()
            buckets = self._empty(torch.int32, groups, rows)
        kernels.finish_rows[(rows,)](
            partials, self.factor, floats, integers, maxima, picked, counters, buckets,
            rows, splits, groups, stride, picks, SPLITS=SPLITS, **_FINISH,
        )  # fmt: skip
        peak, log_sum, entropy = floats.unbind()
        argmax, ahead = integers.unbind()

        top_logits, top_ids = self._empty(torch.float32, rows, k), self._empty(torch.int32, rows, k)
        if k and self.stores:
            kernels.top_of_stored[(rows,)](
                self.stored, scratch, top_logits, top_ids, k, stride,
                PADDED=tiles * block_n, GROUP=_GROUP, MANY=_sort_size(k), **_STORED_SORT,
            )  # fmt: skip
        elif k:
            helpers = ceil_div(rows, _HELPER_ROWS)
            kernels.recompute_groups[(groups * helpers,)](
                hidden, weight, *operands.activation(head), counters, buckets, scratch,
                rows, len(weight), picks, helpers,
                **operands.widths(self.side), GROUP=_GROUP, **_RECOMPUTE,
            )  # fmt: skip
            survivors = self._empty(torch.int32, rows, 2, k + SORT_SLACK.value)
            kernels.sort_finalists[(rows,)](
                scratch, picked, survivors, top_logits, top_ids, picks, k,
                GROUP=_GROUP, **_SHORT_SORT if k <= SHORT_K else _LONG_SORT,
            )  # fmt: skip
        return Summary(peak, log_sum, argmax, top_logits, top_ids, entropy, ahead)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.factor.device)
