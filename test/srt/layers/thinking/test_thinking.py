"""The budget's state machine on the host, in PyTorch and in Triton, against the whole history."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.budgeted import forced_tokens
from support.devices import use_kernels

from sglang_ext.srt.layers.thinking import BudgetTable, DraftTree, Rules, State

GPU = torch.cuda.is_available()
DEVICE, VOCAB = "cuda" if GPU else "cpu", 4
# Three tokens make markers overlap themselves and each other. The fourth is in none.
markers = st.lists(st.integers(0, 2), min_size=1, max_size=3)
tokens = st.integers(0, VOCAB - 1)
alike = st.sampled_from([0, 1, 1 << 8, 1 << 16])
rules = st.builds(
    Rules,
    st.integers(0, 5),
    markers,
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=3), min_size=1, max_size=2),
    st.lists(st.integers(0, 2), min_size=1, max_size=5),
)


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    use_kernels(monkeypatch, request.param == "triton")


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def expected(rules, prompt, output):
    return forced_tokens(prompt, output, rules.budget, rules.start, rules.ends, rules.close)


def first_state(rules, prompt):
    return rules.after_prompt(prompt) or rules.replay(State(), prompt[-len(rules.start) :])[0]


def only_token(row):
    """The one token that a row allows, or None if it is untouched."""
    if (row == 1).all():
        return None
    assert row.max() == 0 and row.isneginf().sum() == VOCAB - 1
    return int(row.argmax())


@settings(max_examples=600)
@given(rules, st.lists(tokens, max_size=10), st.lists(tokens, max_size=24))
def test_the_host_agrees_with_the_history(rules, prompt, wishes):
    output = []
    for wish in wishes:
        due = expected(rules, prompt, output)[0][-1]
        output.append(wish if due is None else due)
    state, closes = rules.replay(first_state(rules, prompt), output)
    forced, expected_closes = expected(rules, prompt, output)
    assert (rules.close[state.at] if state.spent >= rules.budget else None) == forced[-1]
    assert closes == expected_closes


@settings(max_examples=200)
@given(st.lists(alike, min_size=1, max_size=2), st.lists(alike, max_size=8))
def test_a_start_is_found_by_its_ids_and_not_their_bytes(start, prompt):
    stops = [n for n in range(len(prompt) + 1) if prompt[:n][-len(start) :] == start]
    state = Rules(99, start, [[7]], [7]).after_prompt(prompt)
    assert (state and state.spent) == (len(prompt) - stops[-1] if stops else None)


@given(st.data(), st.sampled_from([1, 3, 6]))
def test_the_device_agrees_with_the_history(backend, data, nodes):
    """Two requests in rows 2 and 0 of three, over plain steps or random trees and acceptance."""
    table, rows, slots = BudgetTable(5, DEVICE), (2, 0), (1, 4)
    requests = [(data.draw(rules), data.draw(st.lists(tokens, max_size=6)), []) for _ in rows]

    def emit(request, logits):
        due = only_token(logits)
        assert due == expected(*request)[0][-1]
        request[2].append(data.draw(tokens) if due is None else due)

    logits = torch.ones(3, VOCAB, device=DEVICE)
    for slot, (own, prompt, _) in zip(slots, requests, strict=True):
        table.words[slot] = tensor(own.words(first_state(own, prompt)))
    table.force(logits, tensor([0]), tensor([[*job, -1] for job in zip(rows, slots, strict=True)]))
    for row, request in zip(rows, requests, strict=True):
        emit(request, logits[row])

    jobs = tensor([[row, slot, row * nodes] for row, slot in zip(rows, slots, strict=True)])
    for _ in range(6):
        drafts, child, sibling = ([[fill] * nodes for _ in range(3)] for fill in (0, -1, -1))
        routes = {}
        for row, request in zip(rows, requests, strict=True):
            drafts[row][0], routes[row] = request[2][-1], [[0]]
            for node in range(1, nodes):
                parent = data.draw(st.integers(0, node - 1))
                sibling[row][node], child[row][parent] = child[row][parent], node
                drafts[row][node] = data.draw(tokens)
                routes[row].append([*routes[row][parent], node])
        logits = torch.ones(3 * nodes, VOCAB, device=DEVICE)
        tree = DraftTree(tensor(child), tensor(sibling)) if nodes > 1 else None
        table.force(logits, tensor(drafts).flatten(), jobs, tree)
        assert (logits[nodes : 2 * nodes] == 1).all()

        accepted, lengths = [[-1] * nodes for _ in range(3)], [1] * 3
        for row, (own, prompt, output) in zip(rows, requests, strict=True):
            possible = []
            for path in routes[row]:
                longer = output + [drafts[row][node] for node in path[1:]]
                forced = expected(own, prompt, longer)[0]
                if all(due in (None, token) for due, token in zip(forced, longer, strict=False)):
                    assert only_token(logits[row * nodes + path[-1]]) == forced[-1]
                    possible.append((path, longer))
            path, output[:] = data.draw(st.sampled_from(possible))
            accepted[row][: len(path)], lengths[row] = [row * nodes + n for n in path], len(path)
            emit((own, prompt, output), logits[row * nodes + path[-1]])
        if tree:
            table.commit(jobs, tensor(accepted).int(), tensor(lengths).int())


def test_a_block_of_drafts_is_a_chain(backend):
    table, logits = BudgetTable(1, DEVICE), torch.ones(5, VOCAB, device=DEVICE)
    table.words[0] = tensor(Rules(3, [0], [[1]], [2, 1]).words(State(spent=0)))
    tree = DraftTree.chains(1, 5, logits.device)
    table.force(logits, tensor([3, 3, 3, 2, 1]), tensor([[0, 0, 0]]), tree)
    assert list(map(only_token, logits)) == [None, None, 2, 1, None]


def test_markers_and_a_close_at_their_limits(backend):
    start, end, close = [0] * 31, [1] * 31, [2] * 255 + [3]
    own, table = Rules(2, start, [end], close), BudgetTable(1, DEVICE)
    prompt = [*start, *[2] * 60]
    table.words[0] = torch.tensor(own.words(own.replay(own.after_prompt(prompt), [2] * 194)[0]))
    found = []
    for token in [2, 3, *start, 1, 1]:
        logits = torch.ones(1, VOCAB, device=DEVICE)
        table.force(logits, torch.tensor([token], device=DEVICE), table.words.new_zeros(1, 3))
        found.append(only_token(logits[0]))
    assert found == [3, *[None] * 33, 2]
    with pytest.raises(ValueError, match="63 tokens together"):
        Rules(0, start, [[*end, 1]], close)
    with pytest.raises(ValueError, match="thinking_close has 257"):
        Rules(0, start, [end], [*close, 1])


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        table = BudgetTable(1, DEVICE)
        table.warm_up(151936, nodes=4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    twin = BudgetTable(1, "cpu")
    twin.warm_up(VOCAB, nodes=4)
    assert table.words[0, :4].any() and torch.equal(table.words.cpu(), twin.words)
