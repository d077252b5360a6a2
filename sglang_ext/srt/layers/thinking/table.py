"""Budgets on the device: a state per request slot, which forces closes without a host sync.

A slot holds the state before the token that its request feeds next. A step reads that token, and
under speculation the drafts below it, so each draft has its own state and nothing is rolled back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.device import has_kernels, power_of_two
from sglang_ext.srt.layers.thinking import reference
from sglang_ext.srt.layers.thinking.rules import CLOSED, RULES_AT, WORDS, State


class DraftTree(NamedTuple):
    """Links [B, n] among each request's nodes, -1 for none. Node 0 is the committed token."""

    first_child: Tensor
    next_sibling: Tensor

    @classmethod
    def chains(cls, requests: int, nodes: int, device: torch.device) -> "DraftTree":
        """Return trees in which each node follows the one before it."""
        child = torch.arange(1, nodes + 1, device=device).repeat(requests, 1)
        return cls(child.masked_fill_(child == nodes, -1), torch.full_like(child, -1))


class BudgetTable:
    """The rules and the state of each request slot.

    `jobs`, throughout, is int64 [J, 3]: a request's row in the batch, its slot, and the index
    of its first token among `tokens`, or -1 if the slot has read that token already.
    """

    def __init__(self, slots: int, device: torch.device | str) -> None:
        self.words = torch.zeros(slots, WORDS, dtype=torch.int64, device=device)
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
        if not has_kernels(logits.device) or logits.stride(1) != 1:
            reference.force_closes(logits, tokens, jobs, tree, self.words, self._reached)
            return
        from sglang_ext.srt.layers.thinking.kernels import force_closes

        links = (None, None) if tree is None else [part.long().contiguous() for part in tree]
        tensors = logits, tokens.long().contiguous(), jobs, *links, self.words, self._reached
        sizes = nodes, logits.stride(0), logits.shape[1], power_of_two(nodes)
        force_closes[(count,)](*tensors, *sizes)

    def commit(self, jobs: Tensor, accept_index: Tensor, lengths: Tensor) -> None:
        """Move each slot to its last accepted node, `accept_index[row, lengths[row] - 1]`."""
        if not has_kernels(jobs.device):
            reference.commit_states(jobs, accept_index, lengths, self.words, self._reached)
            return
        from sglang_ext.srt.layers.thinking.kernels import commit_states

        count, nodes, _ = self._reached.shape
        kept = accept_index.int().contiguous(), lengths.int().contiguous()
        commit_states[(count,)](jobs, *kept, self.words, self._reached, nodes, kept[0].shape[1])

    def cut(self, slots: Tensor) -> None:
        """Apply `Rules.cut` to these slots."""
        column = State._fields.index("spent")
        spent, budget = self.words[slots, column], self.words[slots, RULES_AT]
        is_open = (spent > CLOSED) & (spent < budget)
        self.words[slots, column] = torch.where(is_open, budget - 1, spent)

    def warm_up(self, vocab_size: int, nodes: int | None) -> None:
        """Compile the kernels, for plain steps and for trees of `nodes`. It overwrites slot 0."""
        logits = self.words.new_zeros(nodes or 1, vocab_size, dtype=torch.float32)
        tokens, jobs = self.words.new_zeros(nodes or 1), self.words.new_zeros(1, 3)
        self.words[0, RULES_AT].fill_(2**31)
        self.force(logits, tokens, jobs)
        if nodes:
            self.force(logits, tokens, jobs, DraftTree.chains(1, nodes, jobs.device))
            self.commit(jobs, tokens[None], tokens + 1)
