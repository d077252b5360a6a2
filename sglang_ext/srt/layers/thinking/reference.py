"""The kernels of `BudgetTable` in plain PyTorch. `words` is the table."""

import math

import torch
from torch import Tensor

from sglang_ext.srt.layers.thinking import rules
from sglang_ext.srt.layers.thinking.rules import CLOSE_AT, CLOSED, RULES_AT


def force_closes(
    logits: Tensor,
    tokens: Tensor,
    jobs: Tensor,
    tree: tuple[Tensor, Tensor] | None,
    words: Tensor,
    reached: Tensor,
) -> None:
    nodes = 1 if tree is None else tree[0].shape[1]
    (rows, slots, first), node = jobs.unbind(1), torch.arange(nodes, device=jobs.device)
    own, token = words[slots, None], tokens[first.clamp(min=0)[:, None] + node]
    root = own[..., :RULES_AT].expand(-1, nodes, -1)
    after = torch.where(first[:, None, None] < 0, root, _read_token(own, root, token))
    if tree is None:
        words[slots, :RULES_AT] = after[:, 0]
    else:
        # A node starts where its parent ends, or where its elder sibling starts.
        child, sibling = (links[rows, None] == node[:, None] for links in tree)
        source, before = (child | sibling).int().argmax(2)[..., None].expand_as(root), root
        for _ in range(nodes - 1):
            ended, started = after.gather(1, source), before.gather(1, source)
            before = torch.where(child.any(2, keepdim=True), ended, started)
            after = _read_token(own, before, token)
        reached.copy_(after)
    due = (after[..., 2] >= own[..., RULES_AT]).flatten()
    forced = own[:, 0, CLOSE_AT:].gather(1, after[..., 3]).view(-1, 1)
    cells = (rows[:, None] * nodes + node).flatten()
    if logits.is_cpu:  # where picking the rows costs no sync
        cells, forced, due = cells[due], forced[due], due[due]
    only = logits.new_full((len(cells), logits.shape[1]), -math.inf).scatter_(1, forced, 0)
    logits[cells] = torch.where(due[:, None], only, logits[cells])


def commit_states(
    jobs: Tensor, accept_index: Tensor, lengths: Tensor, words: Tensor, reached: Tensor
) -> None:
    (rows, slots, _), (count, nodes, _) = jobs.unbind(1), reached.shape
    node = accept_index[rows, lengths[rows] - 1] - rows * nodes
    words[slots, :RULES_AT] = reached[torch.arange(count, device=jobs.device), node]


def _read_token(words: Tensor, state: Tensor, token: Tensor) -> Tensor:
    """Return each `state` [J, n, 4] after one `token` [J, n]. See `Rules.replay`."""
    marks, begun, spent, at = state.unbind(2)
    budget, heads, opens, ends, close_length = words[..., RULES_AT : RULES_AT + 5].unbind(2)
    lane = torch.arange(rules.MAX_MARKER_TOKENS, device=token.device)

    def places(first: int) -> Tensor:
        return ((words[..., first + lane] == token[..., None]).long() << lane).sum(2)

    is_open, forcing = spent != CLOSED, spent >= budget
    marks = (marks << 1 | heads) & places(rules.MARKERS_AT) * ~forcing
    begun = (begun << 1 | 1) & places(CLOSE_AT) * (is_open & ~forcing)
    at = torch.where(forcing, at + 1, (begun[..., None] >> lane > 0).sum(2))
    closes = is_open & ((marks & ends != 0) | (at == close_length))
    begins = ~is_open & (marks & opens != 0)
    spent = torch.where(closes, CLOSED, torch.minimum(spent + (is_open | begins), budget + 1))
    keep = ~(closes | begins)
    return torch.stack([marks * keep, begun * keep, spent, at * keep], 2)
