"""Triton kernels of `paths`. A program follows one request's accepted path, token by token."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.thinking import rules
from sglang_ext.srt.layers.thinking.kernels import load_state, places_in, read_token, store_state

_WORDS, _RULES = tl.constexpr(rules.WORDS), tl.constexpr(rules.RULES_AT)
_MARKERS, _CLOSE = tl.constexpr(rules.MARKERS_AT), tl.constexpr(rules.CLOSE_AT)


@triton.jit
def _feed(
    slot: tl.tensor,
    marks: tl.tensor,
    begun: tl.tensor,
    spent: tl.tensor,
    at: tl.tensor,
    token: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The state after `token`, and then the token that must follow, or -1."""
    fed = token + tl.zeros([1], tl.int64)
    in_markers, in_close = places_in(slot + _MARKERS, fed), places_in(slot + _CLOSE, fed)
    marks, begun, spent, at = read_token(slot, marks, begun, spent, at, in_markers, in_close)
    forced = tl.load(slot + _CLOSE + at, spent >= tl.load(slot + _RULES), -1)
    return marks, begun, spent, at, tl.max(forced)


@triton.jit(
    do_not_specialize=["nodes", "depth"],
    do_not_specialize_on_alignment=["drafts", "tokens", "accept_index", "lengths", "slots"],
)
def amend_paths(
    drafts: tl.tensor,
    tokens: tl.tensor,
    accept_index: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    words: tl.tensor,
    nodes: tl.tensor,
    depth: tl.tensor,
) -> None:
    """End a path with the close's token, at the first place that must have it and has another."""
    row = tl.program_id(0)
    index = tl.load(slots + row).to(tl.int64)
    if index >= 0:
        slot, path = words + index * _WORDS, accept_index + row * depth
        marks, begun, spent, at = load_state(slot, 1)
        token = tl.load(drafts + row * nodes).to(tl.int64)
        accepted, kept = tl.load(lengths + row).to(tl.int32), tl.full([], 0, tl.int32)
        instead = tl.full([], -1, tl.int64)
        while (kept < accepted) & (instead < 0):
            marks, begun, spent, at, forced = _feed(slot, marks, begun, spent, at, token)
            token = tl.load(tokens + tl.load(path + kept)).to(tl.int64)
            instead, kept = tl.where(forced == token, -1, forced), kept + 1
        tl.debug_barrier()  # every thread has read what one is about to write
        store_state(slot + tl.arange(0, 1), marks, begun, spent, at, None)
        if instead >= 0:
            tl.store(tokens + tl.load(path + kept - 1), instead)
            tl.store(lengths + row, kept)
            for place in range(kept, accepted):
                tl.store(path + place, -1)


@triton.jit(
    do_not_specialize=["nodes", "depth"],
    do_not_specialize_on_alignment=["best", "drafts", "first_child", "next_sibling", "slots"],
)
def choose_paths(
    best: tl.tensor,
    drafts: tl.tensor,
    first_child: tl.tensor,
    next_sibling: tl.tensor,
    tokens: tl.tensor,
    accept_index: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    words: tl.tensor,
    nodes: tl.tensor,
    depth: tl.tensor,
) -> None:
    """Walk down a tree while a child holds its parent's forced token, or else its `best`."""
    row = tl.program_id(0)
    index, root = tl.load(slots + row).to(tl.int64), row.to(tl.int64) * nodes
    slot, path = words + tl.maximum(index, 0) * _WORDS, accept_index + row * depth
    marks, begun, spent, at = load_state(slot, 1)
    for each in range(nodes):
        tl.store(tokens + root + each, 0)
    tl.debug_barrier()  # the slot is read, and the tokens are cleared, before either is written
    node, kept = tl.full([], 0, tl.int64), tl.full([], 0, tl.int32)
    token = tl.load(drafts + root).to(tl.int64)
    while (node >= 0) & (kept < depth):
        if index >= 0:
            marks, begun, spent, at, token = _feed(slot, marks, begun, spent, at, token)
        if (index < 0) | (token < 0):
            token = tl.load(best + root + node)
        tl.store(tokens + root + node, token)
        tl.store(path + kept, root + node)
        node, kept = tl.load(first_child + root + node).to(tl.int64), kept + 1
        while (node >= 0) & (tl.load(drafts + root + tl.maximum(node, 0)) != token):
            node = tl.load(next_sibling + root + node).to(tl.int64)
    tl.store(lengths + row, kept)
    for place in range(kept, depth):
        tl.store(path + place, -1)
    if index >= 0:
        store_state(slot + tl.arange(0, 1), marks, begun, spent, at, None)
