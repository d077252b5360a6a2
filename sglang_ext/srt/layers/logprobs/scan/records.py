"""A decoding step's logprobs, packed (see `record_layout`) for their way to the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import chunks
from sglang_ext.srt.layers.logprobs.scan import record_layout
from sglang_ext.srt.layers.logprobs.types import Logprobs, Wanted


class Settings(NamedTuple):
    """The logprob options of a batch of B requests."""

    temperatures: Tensor  # float32 [B]
    top_k: int
    candidate_ids: Tensor  # int64 [B, m]


class Accepted(NamedTuple):
    """The rows that a speculative step kept. Request b has `rows[b, :lengths[b]]`."""

    rows: Tensor  # [B, width], into the logits and tokens
    lengths: Tensor  # [B]


def step_records(
    logits: Tensor, tokens: Tensor, settings: Settings, accepted: Accepted | None = None
) -> Tensor:
    """Return the records [B, width, words] of `tokens` [R] under `logits` [R, V].

    On a GPU it makes no host sync. Rejected rows are not read, and their records are undefined.
    """
    (requests, candidates), top_k = settings.candidate_ids.shape, settings.top_k
    width = 1 if accepted is None else accepted.rows.shape[1]
    words = record_layout.words(top_k, candidates)
    records = logits.new_empty(requests, width, words, dtype=torch.int32)
    if chunks.scans(logits, top_k):
        from sglang_ext.srt.layers.logprobs.scan.launchers import scan_step

        scan_step(records, logits, tokens, *settings, *accepted or (None, None))
        return records
    if accepted is None:
        request = rows = torch.arange(requests, device=logits.device)
        place = torch.zeros_like(request)
    else:
        kept = torch.arange(width, device=logits.device) < accepted.lengths[:, None]
        request, place = kept.nonzero().unbind(1)
        rows = accepted.rows[request, place]
    temperatures, ids = settings.temperatures[request], settings.candidate_ids[request]
    records[request, place] = _packed(logits, rows, tokens[rows], temperatures, top_k, ids)
    return records


def exact_records(logprobs: Tensor, tokens: Tensor, settings: Settings) -> Tensor:
    """Return records [B, 1, words] that hold the very bits of `logprobs` [B, V]."""
    rows = torch.arange(len(settings.temperatures), device=tokens.device)
    packed = _packed(logprobs, rows, tokens[rows], None, settings.top_k, settings.candidate_ids)
    return packed[:, None]


def warm_up(vocab_size: int, device: torch.device | str, speculative: bool) -> None:
    """Compile the kernels of `step_records`. Samplers differ in the type of their tokens."""
    logits = torch.zeros(1, vocab_size, device=device)
    if not chunks.scans(logits):
        return
    settings = Settings(logits.new_ones(1), 0, logits.new_zeros(1, 0, dtype=torch.int64))
    for dtype in torch.int32, torch.int64:
        tokens = logits.new_zeros(1, dtype=dtype)
        step_records(logits, tokens, settings)
        if speculative:
            step_records(logits, tokens, settings, Accepted(tokens[None], tokens + 1))
    # The scan also reads the chunks of a head that cannot be fused.
    out = Logprobs.empty(1, Wanted(), None, logits.device)
    chunks.score_logits(logits, tokens, tokens, logits.new_ones(1), None, out)


def _packed(
    logits: Tensor,
    rows: Tensor,
    tokens: Tensor,
    temperatures: Tensor | None,
    top_k: int,
    candidate_ids: Tensor,
) -> Tensor:
    """Return the twin's records. Without `temperatures`, the logits are logprobs already."""
    wanted = Wanted(top_k, entropy=True, ranks=True)
    out = Logprobs.empty(len(tokens), wanted, candidate_ids.shape[1], tokens.device)
    chunks.score_logits(logits, rows, tokens.long(), temperatures, candidate_ids, out)
    parts: list[Any] = [tokens, out.logprobs, out.argmax, out.entropy, out.ranks]
    parts += out.top_logprobs, out.top_ids, out.candidate_logprobs
    words = [part.view(torch.int32) if part.is_floating_point() else part.int() for part in parts]
    return torch.column_stack(words)
