"""KV slots under speculation. Each hook fills its last tensor, as the kernel it replaces does."""

from typing import Any

import torch
from torch import Tensor


def _windows(requests: Tensor, table: Tensor, starts: Tensor, width: int) -> Tensor:
    return table[requests[:, None], starts[:, None] + torch.arange(width)].flatten().long()


def for_verify(req_pool_indices: Tensor, req_to_token: Tensor, **call: Any) -> Tensor:
    return _windows(req_pool_indices, req_to_token, call["start_offset"], call["draft_token_num"])


def for_draft(original: object, *args: Any, **_: object) -> None:
    requests, table, lengths, out, topk, steps = args
    out.copy_(_windows(requests, table, lengths, topk * steps))


def assign(original: object, *args: Any) -> None:
    """Write newly allocated `slots` into each request's row, from its start to its stop."""
    requests, table, starts, stops, slots, batch_size = args
    counts = (stops - starts)[:batch_size]
    request, step = (torch.arange(int(counts.max())) < counts[:, None]).nonzero().unbind(1)
    table[requests[request], starts[request] + step] = slots[: len(step)].to(table.dtype)


def front(original: object, counts: Tensor, slots: Tensor, out: Tensor) -> None:
    """Pack the first `counts` slots of each request's window."""
    windows = slots.view(len(counts), -1)
    kept = windows[torch.arange(windows.shape[1]) < counts[:, None]]
    out[: len(kept)] = kept


def accepted(original: object, accept_index: Tensor, slots: Tensor, out: Tensor, size: int) -> None:
    kept = slots[accept_index[accept_index >= 0]]
    out[: len(kept)] = kept


def skip_copy_kernel(original: object, pool: object) -> None:
    """Do nothing: here the pool moves KV with PyTorch, and has no kernel to warm up."""
