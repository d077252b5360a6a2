"""A decoding step's logprobs, packed (see `record_layout`) for their way to the host."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.logprobs import fused, record_layout, stored
from sglang_ext.srt.layers.logprobs.accepted import bind_accepted
from sglang_ext.srt.layers.logprobs.types import Logprobs, Wanted


class Accepted(NamedTuple):
    """What a speculative step kept: request b's tokens are those of `rows[b, :lengths[b]]`."""

    rows: Tensor  # [B, width], into the logits and tokens
    lengths: Tensor  # [B]


class StepScorer:
    """Scores the steps of one batch of requests, on one stream, without a host sync.

    `temperatures` is float32 [B] and `candidate_ids` int64 [B, m]. A scheduler's time per step is
    scarce, so memory and launch arguments are kept from one step to the next.
    """

    def __init__(self, temperatures: Tensor, top_k: int, candidate_ids: Tensor) -> None:
        self.temperatures, self.top_k, self.candidate_ids = temperatures, top_k, candidate_ids
        self._form: Hashable = None
        self._width = 0

    def __call__(
        self,
        logits: Tensor,
        tokens: Tensor,
        accepted: Accepted | None = None,
        tape: Tensor | None = None,
        turn: int = 0,
        greedy: bool = False,
    ) -> Tensor:
        """Records [B, width, words] of `tokens` [R] under `logits` [R, V], until the next call.

        They also go to `tape[turn]`, which is pinned host memory for a GPU. Rejected rows are not
        read, and their records are undefined. With `greedy`, the same pass fills `tokens` with
        each row's argmax.
        """
        width, rows_type = (
            (1, None) if accepted is None else (accepted.rows.shape[1], accepted.rows.dtype)
        )
        layout = logits.shape[1], logits.stride(0), logits.data_ptr() % 16
        form = layout, logits.dtype, tokens.dtype, rows_type, greedy
        if form != self._form or width != self._width:
            self._prepare(logits, width, form, greedy)
            if accepted is not None:
                self._list_work = bind_accepted(len(self._records), width, logits.device)
        work = rows = None
        if accepted is not None:
            work, rows = self._list_work(accepted.lengths), accepted.rows.contiguous()
        if self._scan is None:
            self._twin(
                logits, torch.argmax(logits, 1, out=tokens) if greedy else tokens, work, rows
            )
            if tape is not None:
                tape[turn].copy_(self._records, non_blocking=logits.is_cuda)
        else:
            self._scan(logits, tokens, work, rows, tape, turn * self._records.numel())
        return self._records

    def exact(self, logprobs: Tensor, tokens: Tensor) -> Tensor:
        """Records [B, 1, words] that hold the very bits of `logprobs` [B, V]."""
        rows = torch.arange(len(self.temperatures), device=tokens.device)
        return _packed(logprobs, rows, tokens[rows], None, self.top_k, self.candidate_ids)[:, None]

    def _prepare(self, logits: Tensor, width: int, form: Hashable, greedy: bool) -> None:
        requests, candidates = self.candidate_ids.shape
        words = record_layout.words(self.top_k, candidates)
        self._records = logits.new_empty(requests, width, words, dtype=torch.int32)
        self._form, self._width, self._scan = form, width, None
        if fused.has_kernels(logits, self.top_k):
            from sglang_ext.srt.layers.logprobs.scan import bind_scan

            settings = self.temperatures, self.candidate_ids, self.top_k
            self._scan = bind_scan(self._records, *settings, logits, form, greedy)

    def _twin(
        self, logits: Tensor, tokens: Tensor, work: Tensor | None, rows: Tensor | None
    ) -> None:
        slots = (
            torch.arange(len(self._records), device=logits.device)
            if work is None
            else work[work >= 0]
        )
        row, request = slots if rows is None else rows.view(-1)[slots], slots // self._width
        self._records.flatten(0, 1)[slots] = _packed(
            logits,
            row,
            tokens[row],
            self.temperatures[request],
            self.top_k,
            self.candidate_ids[request],
        )


def warm_up(vocab_size: int, device: torch.device | str, speculative: bool) -> None:
    """Compile the kernels of `StepScorer`. Samplers differ in the type of their tokens."""
    logits = torch.zeros(1, vocab_size, device=device)
    if not fused.has_kernels(logits):
        return
    scorer = StepScorer(logits.new_ones(1), 0, logits.new_zeros(1, 0, dtype=torch.int64))
    for dtype in torch.int32, torch.int64:
        tokens = logits.new_zeros(1, dtype=dtype)
        scorer(logits, tokens)
        if speculative and dtype == torch.int32:
            scorer(logits, tokens, Accepted(tokens[None], tokens + 1))
    scorer(logits, tokens, greedy=True)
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
