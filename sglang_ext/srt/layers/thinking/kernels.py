"""Triton kernels of `BudgetTable`. A program serves one request, with its states in registers."""

import triton
import triton.language as tl

from sglang_ext.srt.layers.thinking import rules

_WORDS, _RULES = tl.constexpr(rules.WORDS), tl.constexpr(rules.RULES_AT)
_MARKERS, _CLOSE = tl.constexpr(rules.MARKERS_AT), tl.constexpr(rules.CLOSE_AT)
_BITS, _CLOSED = tl.constexpr(rules.MAX_MARKER_TOKENS), tl.constexpr(rules.CLOSED)
_FILL, _SCAN = tl.constexpr(4096), tl.constexpr(16384)


@triton.jit
def load_state(slot: tl.tensor, NODES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A slot's `State`, once for each node."""
    first = slot + tl.zeros([NODES], tl.int32)
    return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@triton.jit
def store_state(
    first: tl.tensor,
    marks: tl.tensor,
    begun: tl.tensor,
    spent: tl.tensor,
    at: tl.tensor,
    used: tl.tensor | None,
) -> None:
    """Each node's `State`, from its address `first` [N] on."""
    tl.store(first, marks, used)
    tl.store(first + 1, begun, used)
    tl.store(first + 2, spent, used)
    tl.store(first + 3, at, used)


@triton.jit
def places_in(pattern: tl.tensor, token: tl.tensor) -> tl.tensor:
    """For each `token` [N], a bit per place of `pattern` that holds it."""
    lane = tl.arange(0, 64).to(tl.int64)
    same = token[:, None] == tl.load(pattern + lane, lane < _BITS, -1)[None, :]
    return tl.sum(same.to(tl.int64) << lane[None, :], 1)


@triton.jit
def read_token(
    slot: tl.tensor,
    marks: tl.tensor,
    begun: tl.tensor,
    spent: tl.tensor,
    at: tl.tensor,
    in_markers: tl.tensor,
    in_close: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """`Rules.replay` for one token per node, given by its `places_in`."""
    budget, heads = tl.load(slot + _RULES), tl.load(slot + _RULES + 1)
    opens, ends = tl.load(slot + _RULES + 2), tl.load(slot + _RULES + 3)
    is_open, forcing = spent != _CLOSED, spent >= budget
    marks = tl.where(forcing, 0, ((marks << 1) | heads) & in_markers)
    begun = tl.where(is_open & (spent < budget), ((begun << 1) | 1) & in_close, 0)
    length = tl.sum(
        ((begun[:, None] >> tl.arange(0, 64).to(tl.int64)[None, :]) > 0).to(tl.int64), 1
    )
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
    """A node starts where its parent ends, or where its elder sibling starts."""
    return tl.sum(tl.where(child, after[None, :], tl.where(sibling, before[None, :], 0)), 1)


@triton.jit
def _advance(
    job: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    first_child: tl.tensor | None,
    next_sibling: tl.tensor | None,
    words: tl.tensor,
    reached: tl.tensor | None,
    nodes: tl.tensor,
    NODES: tl.constexpr,
) -> tl.tensor:
    """Derive and store each node's state. Returns the token that each must take, or -1."""
    row, first = tl.load(jobs + 3 * job), tl.load(jobs + 3 * job + 2)
    slot = words + tl.load(jobs + 3 * job + 1) * _WORDS
    node = tl.arange(0, NODES)
    used = node < nodes
    token = tl.load(tokens + first + node, used & (first >= 0), 0).to(tl.int64)
    in_markers, in_close = places_in(slot + _MARKERS, token), places_in(slot + _CLOSE, token)

    marks0, begun0, spent0, at0 = load_state(slot, NODES)
    marks, begun, spent, at = read_token(slot, marks0, begun0, spent0, at0, in_markers, in_close)
    if first_child is None:
        marks, begun = tl.where(first < 0, marks0, marks), tl.where(first < 0, begun0, begun)
        spent, at = tl.where(first < 0, spent0, spent), tl.where(first < 0, at0, at)
        out = slot + 0 * node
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
            marks, begun, spent, at = read_token(
                slot, marks0, begun0, spent0, at0, in_markers, in_close
            )
        out = reached + (job * nodes + node) * _RULES
    forced = tl.load(slot + _CLOSE + at, used & (spent >= tl.load(slot + _RULES)), -1)
    tl.debug_barrier()  # every warp has read the slot before one writes it
    store_state(out, marks, begun, spent, at, used)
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


@triton.jit
def _argmax(row: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """As PyTorch's: the first of equals, and NaN counts as the largest."""
    lane = tl.arange(0, _SCAN)
    peaks, starts = tl.full([_SCAN], -float("inf"), tl.float32), tl.zeros([_SCAN], tl.int32)
    for start in range(0, VOCAB, _SCAN):
        logits = tl.load(row + start + lane, start + lane < VOCAB, -float("inf")).to(tl.float32)
        logits = tl.where(logits == logits, logits, float("inf"))
        starts, peaks = tl.where(logits > peaks, start, starts), tl.maximum(logits, peaks)
    return tl.min(tl.where(peaks == tl.max(peaks), starts + lane, VOCAB))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens", "jobs"])
def choose_tokens(
    logits: tl.tensor,
    tokens: tl.tensor,
    jobs: tl.tensor,
    words: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """A plain greedy step: each row's forced token, or else its argmax. There are `count` jobs."""
    row, job = tl.program_id(0), tl.full([], -1, tl.int32)
    for start in range(0, count, 512):
        index = start + tl.arange(0, 512)
        is_own = tl.load(jobs + 3 * index, index < count, -1) == row
        job = tl.maximum(job, tl.max(tl.where(is_own, index, -1)))
    token = tl.full([], -1, tl.int64)
    if job >= 0:
        token = tl.max(_advance(job, tokens, jobs, None, None, words, None, 1, 1))
    if token < 0:
        token = _argmax(logits + row.to(tl.int64) * stride, VOCAB).to(tl.int64)
    tl.store(chosen + row, token)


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
