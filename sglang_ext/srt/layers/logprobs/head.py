"""The fused head on the GPU: exact top-k at matmul speed, without storing logits.

A row's k best tokens lie in the k vocabulary groups with the highest maxima, whatever the data.
So one sweep of the matmul keeps only softmax sums and a maximum per group; each row picks its k
best groups; those (row, group) pairs are multiplied again; and the top k are taken from them.

Multiplying again gathers a hidden row for each wanted id. Where very many are wanted, the sweep
stores the logits of a few hundred rows at a time instead.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_ext.srt.layers.logprobs import head_kernels as kernels
from sglang_ext.srt.layers.logprobs.select_kernels import SORT_SLACK
from sglang_ext.srt.layers.logprobs.types import SHORT_K, Head, Summary, Wanted
from sglang_ext.srt.layers.softmax_kernels import LIVE

_MAX_ROWS = 8192
_SCRATCH_BYTES, _STORING_BYTES = 240 << 20, 480 << 20
_SPLITS = 256
_GROUP = 64
# Hidden rows that stay in L2 while the weight streams past them.
_BAND_BYTES = 16 << 20
# Rows per program that shares a group's second matmul.
_HELPER_ROWS = 1024

# Launch settings, tuned on an H200. `_NARROW_SWEEP` fits cards with less shared memory.
# `_PLAIN_SWEEP` is for cards before Hopper, where a descriptor would compile to 2-byte loads.
_AT = {"BLOCK": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 3}
_SWEEP = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4, "TMA": 1}
_NARROW_SWEEP = _SWEEP | {"BLOCK_N": 128, "num_stages": 2}
_PLAIN_SWEEP = _NARROW_SWEEP | {"TMA": 0, "num_stages": 3}
_FINISH = {"BLOCK": 128, "num_warps": 1}
_RECOMPUTE = {"BLOCK_M": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
_SHORT_SORT = {"BLOCK": 256, "TILE": 16, "num_warps": 1}
_LONG_SORT = {"BLOCK": 512, "TILE": 32, "num_warps": 4}
_STORED_SORT = {"num_warps": 16}


def storing_rows(vocab_size: int, width: int, top_k: int, candidates: int) -> int:
    """The rows of a chunk whose logits are stored, or 0 where that does not pay."""
    if top_k + candidates <= max(160, 384 * 1024 // width):
        return 0
    words = vocab_size + 256 + _stored_scratch(vocab_size + 256, top_k) + 5 * _SPLITS + 4 * top_k
    return min(_MAX_ROWS, _STORING_BYTES // (4 * words + 24 * candidates) // 128 * 128)


def _stored_scratch(padded: int, top_k: int) -> int:
    return _ceil_div(padded // _GROUP + top_k * (_GROUP + 1) + _sort_size(top_k), 16) * 16


def _sort_size(top_k: int) -> int:
    return 512 if top_k <= 256 else 2048


def chunk_rows(vocab_size: int, top_k: int) -> int:
    """The most rows whose scratch memory fits the budget: a power of two."""
    groups = _ceil_div(vocab_size, _GROUP)
    finalists = min(top_k, groups) * _GROUP
    words = max(groups, finalists) + groups + 6 * top_k + 5 * _SPLITS
    fitting = max(1, _SCRATCH_BYTES // (4 * words))
    return min(_MAX_ROWS, 1 << fitting.bit_length() - 1)


def prepare(head: Head, stores: bool) -> Callable[[Tensor, Tensor], "HeadLogits"]:
    """What turns hidden rows and their inverse temperatures into `HeadLogits`."""
    bias = None if head.bias is None else _dense(head.bias)
    head = replace(head, weight=_dense(head.weight), bias=bias)

    def logits(hidden: Tensor, factor: Tensor) -> HeadLogits:
        if head.softcap is None and head.scale != 1:
            factor = factor * head.scale
        if hidden.dtype == torch.float32:
            # A bf16 value and its bf16 remainder hold 16 bits, and both run on tensor cores.
            rounded = hidden.bfloat16()
            hidden = torch.cat([rounded, (hidden - rounded).bfloat16()], 1)
        return HeadLogits(_dense(hidden), head, factor, stores)

    return logits


@dataclass
class HeadLogits:
    """The logits of `hidden` [N, H] under `head`, computed when they are needed."""

    hidden: Tensor
    head: Head
    factor: Tensor
    stores: bool
    stored: Tensor | None = None  # once it is summarized

    def at(self, ids: Tensor) -> Tensor:
        if self.stored is not None:
            known = ids.clamp(0, len(self.head.weight) - 1)
            found = self.stored.gather(1, known)
            return found.masked_fill_((known != ids) | (found < LIVE.value), -torch.inf)
        rows, per_row = ids.shape
        out = self._empty(torch.float32, rows, per_row)
        kernels.logits_at[(_ceil_div(rows * per_row, _AT["BLOCK"]),)](
            self.hidden, self.head.weight, *self._activation(), ids, out,
            rows, len(self.head.weight), per_row, *ids.stride(),
            **self._widths(), **_AT,
        )  # fmt: skip
        return out

    def summarize(self, target_logits: Tensor, wanted: Wanted) -> Summary:
        (rows, width), weight, k = self.hidden.shape, self.head.weight, wanted.top_k
        processors, tiling = _tiling(self.hidden.device)
        block_m, block_n, block_k = tiling["BLOCK_M"], tiling["BLOCK_N"], tiling["BLOCK_K"]
        row_blocks, tiles = _ceil_div(rows, block_m), _ceil_div(len(weight), block_n)
        splits = _balanced_splits(row_blocks, tiles, processors)
        groups = _ceil_div(len(weight), _GROUP)
        stride, picks = _ceil_div(groups, 16) * 16, min(k, groups)

        partials = self._empty(torch.float32, rows, 5, _SPLITS)
        if self.stores:
            self.stored = self._empty(torch.float32, rows, tiles * block_n)
            stride = _stored_scratch(tiles * block_n, k)
        # The maxima are dead once the groups are picked, so the finalists take their place.
        words = max(stride, picks * _GROUP)
        scratch = self._empty(torch.float32, rows, words) if k or self.stores else None
        operands = (
            TensorDescriptor.from_tensor(matrix, [height, block_k]) if tiling["TMA"] else matrix
            for matrix, height in ((self.hidden, block_m), (weight, block_n))
        )
        kernels.sweep_vocabulary[(row_blocks * splits,)](
            *operands, *self._activation(), self.factor, target_logits,
            partials, scratch, self.stored, rows, len(weight), splits, stride,
            EXTRAS=wanted.entropy or wanted.ranks or self.stores,  # which has one variant
            **self._widths(), GROUP=_GROUP, SPLITS=_SPLITS,
            BAND=max(1, _BAND_BYTES // (2 * width * block_m)), **tiling,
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
            rows, splits, groups, stride, picks, SPLITS=_SPLITS, **_FINISH,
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
            helpers = _ceil_div(rows, _HELPER_ROWS)
            kernels.recompute_groups[(groups * helpers,)](
                self.hidden, weight, *self._activation(), counters, buckets, scratch,
                rows, len(weight), picks, helpers, **self._widths(), GROUP=_GROUP, **_RECOMPUTE,
            )  # fmt: skip
            survivors = self._empty(torch.int32, rows, 2, k + SORT_SLACK.value)
            kernels.sort_finalists[(rows,)](
                scratch, picked, survivors, top_logits, top_ids, picks, k,
                GROUP=_GROUP, **_SHORT_SORT if k <= SHORT_K else _LONG_SORT,
            )  # fmt: skip
        return Summary(peak, log_sum, argmax, top_logits, top_ids, entropy, ahead)

    def _widths(self) -> dict[str, int]:
        width = self.head.weight.shape[1]
        return {"WIDTH": width, "TERMS": self.hidden.shape[1] // width}

    def _activation(self) -> tuple[Tensor | None, float, float | None]:
        softcap = self.head.softcap
        return self.head.bias, float(self.head.scale), None if softcap is None else float(softcap)

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.hidden.device)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as TMA needs. A model's own tensors are not copied."""
    if tensor.ndim == 2 and tensor.shape[1] % 8:
        tensor = pad(tensor, (0, -tensor.shape[1] % 8))
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


@functools.cache
def _tiling(device: torch.device) -> tuple[int, dict[str, int]]:
    """The number of multiprocessors, and the tiling that suits them."""
    if device.type != "cuda":  # Triton's interpreter
        return 4, _SWEEP
    card: Any = torch.cuda.get_device_properties(device)
    if card.major < 9:
        return card.multi_processor_count, _PLAIN_SWEEP
    roomy = card.shared_memory_per_block_optin >= 200 << 10
    return card.multi_processor_count, _SWEEP if roomy else _NARROW_SWEEP


@functools.cache
def _balanced_splits(row_blocks: int, tiles: int, processors: int) -> int:
    """The number of vocabulary splits with which the last wave of programs ends soonest."""

    def duration(splits: int) -> float:
        start_up = 0.15  # filling a program's pipeline, in tiles
        return _ceil_div(row_blocks * splits, processors) * (_ceil_div(tiles, splits) + start_up)

    return min(range(1, min(tiles, _SPLITS) + 1), key=duration)
