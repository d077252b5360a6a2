"""Budgets on the device: a state per request slot, which forces closes without a host sync.

A slot holds the state before the token that its request feeds next. A step reads that token, and
under speculation the drafts below it, so each draft has its own state and nothing is rolled back.
`paths` has cheaper ways, for a verification that needs no masked rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.launch import launch
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.layers.thinking import rules
from sglang_ext.srt.layers.thinking.rules import CLOSE_AT, CLOSED, MARKERS_AT, RULES_AT


class DraftTree(NamedTuple):
    """Links [B, n] among each request's nodes, -1 for none. Node 0 is the committed token."""

    first_child: Tensor
    next_sibling: Tensor


class BudgetTable:
    """`jobs`, throughout, is int64 [J, 3]: a request's row in the batch, its slot, and the index
    of its first token among `tokens`, or -1 if the slot has read that token already."""

    def __init__(self, slots: int, device: torch.device | str) -> None:
        self.words = torch.zeros(slots, rules.WORDS, dtype=torch.int64, device=device)
        self._reached = self.words

    def force(
        self, logits: Tensor, tokens: Tensor, jobs: Tensor, tree: DraftTree | None = None
    ) -> None:
        """Read `tokens`, and leave only the close's next token in each row that must take it.

        `logits` is [B * n, V]. With a `tree`, the slots do not move until `commit`.
        """
        count, nodes = jobs.shape[0], 1 if tree is None else tree.first_child.shape[1]
        if tree is not None:
            self._reached = self.words.new_empty(count, nodes, RULES_AT)
        if not fused.has_kernels(logits):
            self._force_twin(logits, tokens, jobs, tree, nodes)
            return
        from sglang_ext.srt.layers.thinking.kernels import force_closes

        vocab, stride, padded = logits.shape[1], logits.stride(0), 1 << (nodes - 1).bit_length()
        links = (None, None) if tree is None else [part.contiguous() for part in tree]
        layout = logits.device, logits.dtype, vocab, stride, logits.data_ptr() % 16
        form = layout, tokens.dtype, padded, tree and (tree[0].dtype, tree[1].dtype)
        launch(
            force_closes, form, count, logits, tokens.contiguous(), jobs, *links, self.words,
            self._reached, nodes, stride, vocab, padded,
        )  # fmt: skip

    def choose_greedily(self, logits: Tensor, tokens: Tensor, jobs: Tensor) -> Tensor:
        """Every row's argmax after a plain `force`, in one launch. `logits` may stay as it is."""
        if not fused.has_kernels(logits):
            self.force(logits, tokens, jobs)
            return logits.argmax(1)
        from sglang_ext.srt.layers.thinking.kernels import choose_tokens

        (rows, vocab), stride = logits.shape, logits.stride(0)
        form = logits.device, logits.dtype, vocab, stride, logits.data_ptr() % 16, tokens.dtype
        chosen = jobs.new_empty(rows)
        launch(
            choose_tokens, form, rows, logits, tokens.contiguous(), jobs, self.words, chosen,
            jobs.shape[0], stride, vocab, num_warps=16,
        )  # fmt: skip
        return chosen

    def commit(self, jobs: Tensor, accept_index: Tensor, lengths: Tensor) -> None:
        """Move each slot to its last accepted node, `accept_index[row, lengths[row] - 1]`."""
        count, nodes, _ = self._reached.shape
        if not fused.has_kernels(jobs):
            rows, slots, _ = jobs.unbind(1)
            node = accept_index[rows, lengths[rows] - 1] - rows * nodes
            job = torch.arange(count, device=jobs.device)
            self.words[slots, :RULES_AT] = self._reached[job, node]
            return
        from sglang_ext.srt.layers.thinking.kernels import commit_states

        launch(
            commit_states, (jobs.device, accept_index.dtype, lengths.dtype), count, jobs,
            accept_index, lengths, self.words, self._reached, nodes, accept_index.stride(0),
        )  # fmt: skip

    def warm_up(self, vocab_size: int, nodes: int | None) -> None:
        """Compile the kernels, for plain steps and for trees of `nodes`. It overwrites slot 0."""
        logits = self.words.new_zeros(nodes or 1, vocab_size, dtype=torch.float32)
        tokens, jobs = self.words.new_zeros(nodes or 1), self.words.new_zeros(1, 3)
        self.words[0, RULES_AT].fill_(2**31)
        self.force(logits, tokens, jobs)
        self.choose_greedily(logits, tokens, jobs)
        if nodes:
            links = tokens[None] - 1
            self.force(logits, tokens, jobs, DraftTree(links, links))
            self.commit(jobs, tokens[None].int(), tokens.int() + 1)

    def _force_twin(
        self, logits: Tensor, tokens: Tensor, jobs: Tensor, tree: DraftTree | None, nodes: int
    ) -> None:
        (rows, slots, first), node = jobs.unbind(1), torch.arange(nodes, device=jobs.device)
        words, token = self.words[slots, None], tokens[first.clamp(min=0)[:, None] + node]
        root = words[..., :RULES_AT].expand(-1, nodes, -1)
        after = torch.where(first[:, None, None] < 0, root, read_token(words, root, token))
        if tree is None:
            self.words[slots, :RULES_AT] = after[:, 0]
        else:
            # A node starts where its parent ends, or where its elder sibling starts.
            child, sibling = (links[rows, None] == node[:, None] for links in tree)
            source, before = (child | sibling).int().argmax(2)[..., None].expand_as(root), root
            for _ in range(nodes - 1):
                ended, started = after.gather(1, source), before.gather(1, source)
                before = torch.where(child.any(2, keepdim=True), ended, started)
                after = read_token(words, before, token)
            self._reached = after
        due = (after[..., 2] >= words[..., RULES_AT]).flatten()
        forced = words[:, 0, CLOSE_AT:].gather(1, after[..., 3]).view(-1, 1)
        cells = (rows[:, None] * nodes + node).flatten()
        if logits.is_cpu:  # where picking the rows costs no sync
            cells, forced, due = cells[due], forced[due], due[due]
        only = logits.new_full((len(cells), logits.shape[1]), -math.inf).scatter_(1, forced, 0)
        logits[cells] = torch.where(due[:, None], only, logits[cells])


def read_token(words: Tensor, state: Tensor, token: Tensor) -> Tensor:
    """`Rules.replay` for one `token` [J, n] after each `state` [J, n, 4]."""
    marks, begun, spent, at = state.unbind(2)
    budget, heads, opens, ends, close_length = words[..., RULES_AT : RULES_AT + 5].unbind(2)
    lane = torch.arange(rules.MAX_MARKER_TOKENS, device=token.device)

    def places(first: int) -> Tensor:
        return ((words[..., first + lane] == token[..., None]).long() << lane).sum(2)

    is_open, forcing = spent != CLOSED, spent >= budget
    marks = (marks << 1 | heads) & places(MARKERS_AT) * ~forcing
    begun = (begun << 1 | 1) & places(CLOSE_AT) * (is_open & ~forcing)
    at = torch.where(forcing, at + 1, (begun[..., None] >> lane > 0).sum(2))
    closes = is_open & ((marks & ends != 0) | (at == close_length))
    begins = ~is_open & (marks & opens != 0)
    spent = torch.where(closes, CLOSED, torch.minimum(spent + (is_open | begins), budget + 1))
    keep = ~(closes | begins)
    return torch.stack([marks * keep, begun * keep, spent, at * keep], 2)
