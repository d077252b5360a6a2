"""Draft trees, and their verification. Arguments follow the kernels that these replace."""

from typing import Any

import torch
from torch import Tensor


def link_tree(
    tree_mask: Tensor,
    lengths: Tensor,
    positions: Tensor,
    rows: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    requests: int,
    nodes: int,
) -> None:
    """Fill positions and links from `tree_mask` [B, n, n], each node's path from the root."""
    node = torch.arange(nodes)
    ancestors = tree_mask.view(requests, nodes, nodes).bool() & (node < node[:, None])
    parent = torch.where(ancestors, node, -1).amax(2)

    def first(matches: Tensor) -> Tensor:
        return torch.where(matches.any(2), matches.int().argmax(2), -1)

    positions.copy_((lengths[:, None] + ancestors.sum(2)).flatten())
    rows.copy_(torch.arange(requests * nodes).view(requests, nodes))
    first_child.copy_(first(parent[:, None, :] == node[:, None]))
    siblings = (parent[:, None, :] == parent[:, :, None]) & (parent[:, :, None] >= 0)
    next_sibling.copy_(first(siblings & (node > node[:, None])))


def build_chain(
    original: object, parents: Tensor, chosen: Tensor, lengths: Tensor, mask: Tensor, *rest: Any
) -> None:
    """Fill the links of a chain of drafts, and each request's flat `mask` [n, length + n]."""
    positions, rows, first_child, next_sibling, _topk, _steps, nodes, _mask_mode = rest
    chain = torch.ones(len(lengths), nodes, nodes, dtype=torch.bool).tril()
    link_tree(chain, lengths, positions, rows, first_child, next_sibling, len(lengths), nodes)
    masks = [chain.new_ones(nodes, n + nodes).tril(n).flatten() for n in lengths.tolist()]
    mask[: sum(map(len, masks))] = torch.cat(masks)


def verify_greedy(original: object, *, target_predict: Tensor, **call: Any) -> tuple[Tensor, ...]:
    """Walk down each tree while a child holds the token that the target chose at its parent."""
    predicts, accepted, rows = call["predicts"], call["accept_index"], call["retrieve_index"]
    requests, nodes = (candidates := call["candidates"]).shape
    predicts[rows.flatten()] = target_predict.flatten().to(predicts.dtype)
    request, node = torch.arange(requests), torch.zeros(requests, dtype=torch.long)
    accepted[:, 0] = rows[:, 0]
    for depth in range(1, accepted.shape[1]):
        wanted, node = target_predict[request, node], call["retrieve_next_token"][request, node]
        for _ in range(nodes):
            wrong = (node >= 0) & (candidates[request, node] != wanted)
            node = torch.where(wrong, call["retrieve_next_sibling"][request, node], node)
        request, node = request[node >= 0], node[node >= 0]
        accepted[request, depth] = rows[request, node].to(accepted.dtype)
    return predicts, accepted, call["accept_token_num"].copy_((accepted >= 0).sum(1) - 1)


def verify_sampled(*, target_probs: Tensor, uniform_samples: Tensor, **call: Any) -> None:
    """Draw the target's token at every node, then walk as the greedy verifier does.

    Each emitted token is a draw from the target given its prefix, so the distribution is exact.
    """
    running = target_probs.double().cumsum(2)
    drawn = torch.searchsorted(running, uniform_samples[..., None] * running[..., -1:], right=True)
    call = {name.replace("retrive", "retrieve"): value for name, value in call.items()}
    verify_greedy(None, target_predict=drawn[..., 0].clamp(max=target_probs.shape[2] - 1), **call)


def bonus_tokens(
    original: object, tokens: Tensor, lengths: Tensor, out: Tensor, stride: int, requests: int
) -> None:
    """Fill `out` with each request's last accepted token."""
    out.copy_(tokens.view(requests, stride)[torch.arange(requests), lengths - 1])
