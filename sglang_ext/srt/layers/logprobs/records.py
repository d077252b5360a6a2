"""A decoding step's logprobs, packed (see `record_layout`) so that one copy takes them all."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import fused, record_layout, stored
from sglang_ext.srt.layers.logprobs.accepted import accepted_rows
from sglang_ext.srt.layers.logprobs.types import Logprobs, Wanted


class Accepted(NamedTuple):
    """What a speculative step kept: request b's tokens are those of `rows[b, :lengths[b]]`."""

    rows: Tensor  # [B, width], into the logits and tokens
    lengths: Tensor  # [B]


def step_records(
    logits: Tensor,
    tokens: Tensor,
    temperatures: Tensor,
    top_k: int,
    candidate_ids: Tensor,
    accepted: Accepted | None = None,
) -> Tensor:
    """Records [B, width, words] of `tokens` [R] under `logits` [R, V], without a host sync.

    Float32 `temperatures` [B] and int64 `candidate_ids` [B, m] are per request.
    Rejected rows are not read, and their records are undefined.
    """
    requests, width = (len(logits), 1) if accepted is None else accepted.rows.shape
    work = rows = None
    if accepted is not None:
        starts = _starts(requests, width, logits.device)
        _, work = accepted_rows(starts, width - accepted.lengths, requests * width)
        rows = accepted.rows.contiguous()
    words = record_layout.words(top_k, candidate_ids.shape[1])
    records = torch.empty(requests, width, words, dtype=torch.int32, device=logits.device)
    if fused.has_kernels(logits, top_k):
        from sglang_ext.srt.layers.logprobs.scan import scan_into_records

        scan_into_records(records, logits, tokens, temperatures, candidate_ids, top_k, work, rows)
        return records

    slots = torch.arange(requests, device=logits.device) if work is None else work[work >= 0].long()
    row, request = slots if rows is None else rows.view(-1)[slots], slots // width
    records.view(-1, words)[slots] = _packed(
        logits, row, tokens[row], temperatures[request], top_k, candidate_ids[request]
    )
    return records


def exact_records(logprobs: Tensor, tokens: Tensor, top_k: int, candidate_ids: Tensor) -> Tensor:
    """Records [B, 1, words] that hold the very bits of `logprobs` [B, V]."""
    rows = torch.arange(len(tokens), device=tokens.device)
    return _packed(logprobs, rows, tokens, None, top_k, candidate_ids)[:, None]


def warm_up(vocab_size: int, device: torch.device | str, speculative: bool) -> None:
    """Compile the kernels of `step_records`. Samplers differ in the type of their tokens."""
    logits = torch.zeros(1, vocab_size, device=device)
    if not fused.has_kernels(logits):
        return
    for dtype in torch.int32, torch.int64:
        tokens = logits.new_zeros(1, dtype=dtype)
        arguments = logits, tokens, logits.new_ones(1), 0, logits.new_zeros(1, 0, dtype=torch.int64)
        step_records(*arguments)
        if speculative and dtype == torch.int32:
            step_records(*arguments, Accepted(tokens[None], tokens + 1))
    # The scan also reads the chunks of a head that cannot be fused.
    out = Logprobs.empty(1, Wanted(), None, logits.device)
    fused.score_logits(logits, tokens, tokens, logits.new_ones(1), None, out)


def _packed(
    logits: Tensor,
    rows: Tensor,
    tokens: Tensor,
    temperatures: Tensor | None,
    top_k: int,
    candidate_ids: Tensor,
) -> Tensor:
    """The PyTorch twin. Without `temperatures`, the logits are logprobs already."""
    wanted = Wanted(top_k, entropy=True, ranks=True)
    out = Logprobs.empty(len(tokens), wanted, candidate_ids.shape[1], tokens.device)
    for span, block in stored.blocks(logits, rows, temperatures):
        fused.score_rows(block, tokens[span].long(), candidate_ids[span], out.rows(span))
    parts = (
        tokens, out.logprobs, out.argmax, out.entropy, out.ranks,
        out.top_logprobs, out.top_ids, out.candidate_logprobs,
    )  # fmt: skip
    words = [
        p.view(torch.int32) if p.is_floating_point() else p.int() for p in parts if p is not None
    ]
    return torch.column_stack(words)


@functools.lru_cache(maxsize=1024)
def _starts(requests: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(0, (requests + 1) * width, width, dtype=torch.int32, device=device)
