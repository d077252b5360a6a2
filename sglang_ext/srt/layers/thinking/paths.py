"""Budgets in a verification whose logits nobody reads afterwards, in one launch.

Only the accepted drafts get a state, and no row is masked. `slots` [B] gives each request's slot of
`table`, or -1 if it has no budget. Each slot moves to the end of its request's path.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sglang_ext.srt.layers.launch import launch
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.layers.thinking.rules import CLOSE_AT, RULES_AT
from sglang_ext.srt.layers.thinking.table import BudgetTable, DraftTree, read_token


class Verified(NamedTuple):
    """The outcome for B requests with n nodes each, in contiguous int32."""

    tokens: Tensor  # [B * n]: the token that follows each accepted node
    accept_index: Tensor  # [B, depth]: the accepted nodes among all B * n, and then -1
    lengths: Tensor  # [B]


def amend(table: BudgetTable, slots: Tensor, drafts: Tensor, verified: Verified) -> None:
    """After a verifier that knows no budget: cut each path where a close is due, and put that in.

    Whether a token is forced follows from those before it, so they keep their distribution.
    """
    if not fused.has_kernels(drafts):
        _amend_twin(table, slots, drafts, verified)
        return
    from sglang_ext.srt.layers.thinking.path_kernels import amend_paths

    requests, depth = verified.accept_index.shape
    launch(
        amend_paths, (drafts.device, drafts.dtype, slots.dtype), requests, drafts.contiguous(),
        *verified, slots, table.words, drafts.numel() // requests, depth, num_warps=1,
    )  # fmt: skip


def choose(
    table: BudgetTable, slots: Tensor, drafts: Tensor, tree: DraftTree, best: Tensor, depth: int
) -> Verified:
    """A greedy verification, from each node's argmax `best`, int64 [B * n]."""
    (requests, nodes), (child, sibling) = tree.first_child.shape, tree
    tokens = best.new_empty(requests * nodes, dtype=torch.int32)
    verified = Verified(tokens, tokens.new_empty(requests, depth), tokens.new_empty(requests))
    if not fused.has_kernels(best):
        _choose_twin(table, slots, drafts, tree, best, verified)
        return verified
    from sglang_ext.srt.layers.thinking.path_kernels import choose_paths

    launch(
        choose_paths, (best.device, drafts.dtype, child.dtype, sibling.dtype, slots.dtype),
        requests, best, drafts.contiguous(), child.contiguous(), sibling.contiguous(), *verified,
        slots, table.words, nodes, depth, num_warps=1,
    )  # fmt: skip
    return verified


def warm_up(table: BudgetTable) -> None:
    """Compile the kernels."""
    none = table.words.new_full((1,), -1)
    amend(table, none, none, choose(table, none, none, DraftTree(none[None], none[None]), none, 1))


class _Walk:
    """Every request's state in PyTorch, as the paths go down side by side."""

    def __init__(self, table: BudgetTable, slots: Tensor) -> None:
        self.table, self.slots, self.words = table, slots, table.words[slots, None]
        self.state = self.words[..., :RULES_AT]

    def follow(self, live: Tensor, fed: Tensor, wished: Tensor) -> Tensor:
        """Read `fed` in the `live` rows. Returns the tokens that follow: forced, or as wished."""
        live = live & (self.slots >= 0)
        after = read_token(self.words, self.state, fed[:, None])
        self.state = torch.where(live[:, None, None], after, self.state)
        due = live & (self.state[:, 0, 2] >= self.words[:, 0, RULES_AT])
        forced = self.words[:, 0, CLOSE_AT:].gather(1, self.state[..., 3])[:, 0]
        return torch.where(due, forced.to(wished.dtype), wished)

    def store(self) -> None:
        """A row without a budget adds nothing to the slot that it borrowed."""
        moves = (self.state - self.words[..., :RULES_AT])[:, 0]
        self.table.words[:, :RULES_AT].index_add_(0, self.slots.clamp(min=0), moves)


def _amend_twin(table: BudgetTable, slots: Tensor, drafts: Tensor, verified: Verified) -> None:
    (tokens, accept_index, lengths), walk = verified, _Walk(table, slots)
    token, roots = drafts.view(len(slots), -1)[:, 0], accept_index[:, 0]
    for place, node in enumerate(accept_index.unbind(1)):
        live = place < lengths
        cells = torch.where(live, node, roots)
        drawn = tokens[cells]
        tokens[cells] = token = walk.follow(live, token, drawn)
        lengths.masked_fill_(token != drawn, place + 1)
        node.masked_fill_(~live, -1)
    walk.store()


def _choose_twin(
    table: BudgetTable, slots: Tensor, drafts: Tensor, tree: DraftTree, best: Tensor, out: Verified
) -> None:
    (requests, nodes), walk = tree.first_child.shape, _Walk(table, slots)
    roots = torch.arange(requests, device=drafts.device) * nodes
    child, sibling = (links.flatten() for links in tree)
    tokens, node = out.tokens.zero_(), torch.zeros_like(roots)
    for accepted in out.accept_index.unbind(1):
        live, cells = node >= 0, roots + node.clamp(min=0)
        wished = torch.where(live, best[cells].int(), tokens[cells])
        tokens[cells] = token = walk.follow(live, drafts[cells], wished)
        accepted.copy_(torch.where(live, cells, -1))
        node = torch.where(live, child[cells], -1)
        for _ in range(nodes - 1):
            cells = roots + node.clamp(min=0)
            node = torch.where((node >= 0) & (drafts[cells] != token), sibling[cells], node)
    out.lengths.copy_((out.accept_index >= 0).sum(1))
    walk.store()
