"""Triton kernels of `BudgetTable`. A program serves one request, with its states in registers."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.thinking import rules

_WORDS, _RULES = tl.constexpr(rules.WORDS), tl.constexpr(rules.RULES_AT)
_MARKERS, _CLOSE = tl.constexpr(rules.MARKERS_AT), tl.constexpr(rules.CLOSE_AT)
_BITS, _CLOSED = tl.constexpr(rules.MAX_MARKER_TOKENS), tl.constexpr(rules.CLOSED)
_FILL = tl.constexpr(4096)


@triton.jit
def _places_in(pattern: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Return for each `token` [N] a bit mask of the places in `pattern` that hold it."""
    lane = tl.arange(0, 64).to(tl.int64)
    same = token[:, None] == tl.load(pattern + lane, lane < _BITS, -1)[None, :]
    return tl.sum(same.to(tl.int64) << lane[None, :], 1)


@triton.jit
def _read_token(
    slot: tl.tensor,
    marks: tl.tensor,
    begun: tl.tensor,
    spent: tl.tensor,
    at: tl.tensor,
    in_markers: tl.tensor,
    in_close: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Return each node's state after one token, given by its `_places_in`. See `Rules.replay`."""
    budget, heads = tl.load(slot + _RULES), tl.load(slot + _RULES + 1)
    opens, ends = tl.load(slot + _RULES + 2), tl.load(slot + _RULES + 3)
    is_open, forcing = spent != _CLOSED, spent >= budget
    marks = tl.where(forcing, 0, ((marks << 1) | heads) & in_markers)
    begun = tl.where(is_open & (spent < budget), ((begun << 1) | 1) & in_close, 0)
    shifted = begun[:, None] >> tl.arange(0, 64).to(tl.int64)[None, :]
    length = tl.sum((shifted > 0).to(tl.int64), 1)
    at = tl.where(forcing, at + 1, length)
    closes = is_open & (((marks & ends) != 0) | (at == tl.load(slot + _RULES + 4)))
    begins = (spent == _CLOSED) & ((marks & opens) != 0)
    spent = tl.where(is_open | begins, tl.minimum(spent, budget) + 1, spent)
    spent, reset = tl.where(closes, _CLOSED, spent), closes | begins
    return tl.where(reset, 0, marks), tl.where(reset, 0, begun), spent, tl.where(reset, 0, at)


@triton.jit
def _inherit(
    child: tl.tensor, sibling: tl.tensor, after: tl.tensor, before: tl.tensor
) -> tl.tensor:
    """Return each node's start: where its parent ends, or where its elder sibling starts."""
    return tl.sum(tl.where(child, after[None, :], tl.where(sibling, before[None, :], 0)), 1)


@triton.jit
def _advance(
    job: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    first_child: tl.tensor | None,
    next_sibling: tl.tensor | None,
    words: tl.tensor,
    reached: tl.tensor,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> tl.tensor:
    """Derive and store each node's state. Returns the token that each must take, or -1."""
    row, first = tl.load(jobs + 3 * job), tl.load(jobs + 3 * job + 2)
    slot = words + tl.load(jobs + 3 * job + 1) * _WORDS
    node = tl.arange(0, NODES)
    used = node < nodes
    token = tl.load(tokens + first + node, used & (first >= 0), 0).to(tl.int64)
    in_markers, in_close = _places_in(slot + _MARKERS, token), _places_in(slot + _CLOSE, token)

    root = slot + 0 * node
    marks0, begun0 = tl.load(root), tl.load(root + 1)
    spent0, at0 = tl.load(root + 2), tl.load(root + 3)
    marks, begun, spent, at = _read_token(slot, marks0, begun0, spent0, at0, in_markers, in_close)
    if first_child is None:
        marks, begun = tl.where(first < 0, marks0, marks), tl.where(first < 0, begun0, begun)
        spent, at = tl.where(first < 0, spent0, spent), tl.where(first < 0, at0, at)
        out = root
    else:
        child = tl.load(first_child + row * nodes + node, used, -1)[None, :] == node[:, None]
        sibling = tl.load(next_sibling + row * nodes + node, used, -1)[None, :] == node[:, None]
        # The root is its own elder sibling, and so keeps its start.
        sibling |= (node[:, None] == 0) & (node[None, :] == 0)
        for _ in range(1, nodes):
            marks0 = _inherit(child, sibling, marks, marks0)
            begun0 = _inherit(child, sibling, begun, begun0)
            spent0 = _inherit(child, sibling, spent, spent0)
            at0 = _inherit(child, sibling, at, at0)
            marks, begun, spent, at = _read_token(
                slot, marks0, begun0, spent0, at0, in_markers, in_close
            )
        out = reached + (job * nodes + node) * _RULES
    forced = tl.load(slot + _CLOSE + at, used & (spent >= tl.load(slot + _RULES)), -1)
    tl.debug_barrier()  # every warp has read the slot before one writes it
    tl.store(out, marks, used)
    tl.store(out + 1, begun, used)
    tl.store(out + 2, spent, used)
    tl.store(out + 3, at, used)
    return forced


@triton.jit(
    do_not_specialize=["nodes"],
    do_not_specialize_on_alignment=["tokens", "jobs", "first_child", "next_sibling", "reached"],
)
def force_closes(
    logits: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    first_child: tl.tensor | None,
    next_sibling: tl.tensor | None,
    words: tl.tensor,
    reached: tl.tensor,
    nodes: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    """Overwrite the rows that are forced, and no others."""
    job, node = tl.program_id(0), tl.arange(0, NODES)
    row = tl.load(jobs + 3 * job)
    forced = _advance(job, tokens, jobs, first_child, next_sibling, words, reached, nodes, NODES)
    for index in range(nodes):
        only = tl.sum(tl.where(node == index, forced, 0))
        if only >= 0:
            cells = logits + (row * nodes + index) * stride
            for start in range(0, VOCAB, _FILL):
                ids = start + tl.arange(0, _FILL)
                tl.store(cells + ids, tl.where(ids == only, 0.0, -float("inf")), ids < VOCAB)


@triton.jit(
    do_not_specialize=["nodes", "depth"],
    do_not_specialize_on_alignment=["jobs", "accept_index", "lengths", "reached"],
)
def commit_states(
    jobs: tl.tensor,
    accept_index: tl.tensor,
    lengths: tl.tensor,
    words: tl.tensor,
    reached: tl.tensor,
    nodes: tl.tensor,
    depth: tl.tensor,
) -> None:
    """Copy the state of a request's last accepted node to its slot."""
    job, word = tl.program_id(0), tl.arange(0, _RULES)
    row, slot = tl.load(jobs + 3 * job), tl.load(jobs + 3 * job + 1)
    node = tl.load(accept_index + row * depth + tl.load(lengths + row) - 1) - row * nodes
    tl.store(words + slot * _WORDS + word, tl.load(reached + (job * nodes + node) * _RULES + word))
