"""A decoding step's logprobs, packed so that one copy takes them to the host.

A record is int32 words, floats by their bits: the token, its logprob, the argmax, the entropy and
the rank, then k top logprobs, k top ids and m candidates' logprobs.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import fused, stored
from sglang_ext.srt.layers.logprobs.accepted import accepted_rows
from sglang_ext.srt.layers.logprobs.types import Logprobs, Wanted

FIXED_WORDS = 5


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

    `temperatures` [B] and `candidate_ids` [B, m] are per request. Rejected rows are not read, and
    their records are undefined.
    """
    requests, width = (len(logits), 1) if accepted is None else accepted.rows.shape
    work = rows = None
    if accepted is not None:
        starts = _starts(requests, width, logits.device)
        _, work = accepted_rows(starts, width - accepted.lengths, requests * width)
        rows = accepted.rows.contiguous()
    words = FIXED_WORDS + 2 * top_k + candidate_ids.shape[1]
    records = torch.empty(requests, width, words, dtype=torch.int32, device=logits.device)
    if fused.has_kernels(logits):
        from sglang_ext.srt.layers.logprobs.scan import scan_into_records

        scan_into_records(records, logits, tokens, temperatures, candidate_ids, top_k, work, rows)
        return records

    slots = torch.arange(requests, device=logits.device) if work is None else work[work >= 0].long()
    for slot in slots.split(stored.block_rows(logits.shape[1])):
        row, request = slot if rows is None else rows.view(-1)[slot], slot // width
        block = stored.StoredLogits(logits[row].float(), 1 / temperatures.view(-1)[request])
        records.view(-1, words)[slot] = pack(block, tokens[row], top_k, candidate_ids[request])
    return records


def pack(logits: stored.StoredLogits, tokens: Tensor, top_k: int, candidate_ids: Tensor) -> Tensor:
    """The PyTorch twin: records [N, words] of a block of rows."""
    wanted = Wanted(top_k, entropy=True, ranks=True)
    out = Logprobs.empty(len(tokens), wanted, candidate_ids.shape[1], tokens.device)
    fused.score_rows(logits, tokens.long(), candidate_ids, out)
    parts = (
        tokens, out.logprobs, out.argmax, out.entropy, out.ranks,
        out.top_logprobs, out.top_ids, out.candidate_logprobs,
    )  # fmt: skip
    return torch.column_stack([as_words(part) for part in parts if part is not None])


def as_words(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32) if tensor.is_floating_point() else tensor.int()


@functools.lru_cache(maxsize=1024)
def _starts(requests: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(0, (requests + 1) * width, width, dtype=torch.int32, device=device)
