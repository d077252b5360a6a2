"""`accepted_rows`: the rows that a speculative step keeps."""

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels
from sglang_ext.srt.layers.logprobs import reference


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
    starts, rejected = cu_query_lens.contiguous(), num_rejected.contiguous()
    if not has_kernels(starts.device):
        return reference.accepted_rows(starts, rejected, capacity)
    from sglang_ext.srt.layers.logprobs.accepted_kernels import list_accepted

    cu_kept, indices, requests = torch.empty_like(starts), starts.new_empty(capacity), len(rejected)
    list_accepted[(requests + 1,)](starts, rejected, cu_kept, indices, requests, capacity, 256)
    return cu_kept, indices
