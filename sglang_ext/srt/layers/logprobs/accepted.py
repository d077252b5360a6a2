"""Which rows of a speculative step were accepted."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from sglang_ext.srt.layers.launch import launch


def accepted_rows(
    cu_query_lens: Tensor, num_rejected: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    """Keep each request's first `length - rejected` rows, without a host sync.

    From cumulative lengths [B + 1] and rejections [B], gives the new cumulative lengths [B + 1]
    and the kept rows' indices [capacity], padded with -1. Rejections are clamped to their
    request's length, and rows beyond `capacity` are left out.
    """
    if num_rejected.ndim != 1 or cu_query_lens.shape != (len(num_rejected) + 1,):
        raise ValueError(
            f"cu_query_lens must be [B + 1] and num_rejected [B], not {list(cu_query_lens.shape)} "
            f"and {list(num_rejected.shape)}"
        )
    if cu_query_lens.is_floating_point() or num_rejected.is_floating_point():
        raise ValueError("cu_query_lens and num_rejected must hold integers")
    if cu_query_lens.device != num_rejected.device:
        raise ValueError("cu_query_lens and num_rejected must be on one device")
    if capacity < 0:
        raise ValueError(f"capacity must be at least 0, not {capacity}")
    compute = _with_kernel if cu_query_lens.is_cuda else _with_torch
    return compute(cu_query_lens.contiguous(), num_rejected.contiguous(), capacity)


def _with_torch(starts: Tensor, rejected: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    cu_kept = torch.zeros_like(starts)
    cu_kept[1:] = (starts.diff() - rejected.clamp(min=0)).clamp(min=0).cumsum(0)
    place = torch.arange(capacity, dtype=starts.dtype, device=starts.device)
    request = torch.searchsorted(cu_kept, place, right=True) - 1
    return cu_kept, torch.where(place < cu_kept[-1], starts[request] + place - cu_kept[request], -1)


def _with_kernel(starts: Tensor, rejected: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    cu_kept, indices = torch.empty_like(starts), starts.new_empty(capacity)
    _launch(starts, rejected, cu_kept, indices, counts_kept=False)
    return cu_kept, indices


def bind_accepted(requests: int, width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The indices of `accepted_rows` for requests of one width, from how many rows each keeps.

    On a GPU it spares the host a subtraction and two allocations: each call overwrites the last.
    """
    starts = _starts(requests, width, device)
    cu_kept, indices = torch.empty_like(starts), starts.new_empty(requests * width)

    def list_rows(lengths: Tensor) -> Tensor:
        if not lengths.is_cuda:
            return accepted_rows(starts, width - lengths, len(indices))[1]
        _launch(starts, lengths.contiguous(), cu_kept, indices, counts_kept=True)
        return indices

    return list_rows


@lru_cache(maxsize=1024)
def _starts(requests: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(0, (requests + 1) * width, width, dtype=torch.int32, device=device)


def _launch(
    starts: Tensor, counts: Tensor, cu_kept: Tensor, indices: Tensor, counts_kept: bool
) -> None:
    from sglang_ext.srt.layers.logprobs.accepted_kernels import list_accepted

    requests = counts.shape[0]
    launch(
        list_accepted, (starts.device, starts.dtype, counts.dtype, counts_kept), requests + 1,
        starts, counts, cu_kept, indices, requests, indices.shape[0], 256, counts_kept,
    )  # fmt: skip
