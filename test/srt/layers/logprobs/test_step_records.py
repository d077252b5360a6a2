"""`accepted_rows` and a decoding step's records, against plain Python and float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.devices import use_kernels

from sglang_ext.srt.layers import accepted_rows
from sglang_ext.srt.layers.logprobs.scan.records import Accepted, Settings, step_records

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows


@pytest.fixture(params=["torch", "kernels"])
def backend(request, monkeypatch):
    use_kernels(monkeypatch, request.param == "kernels")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def check_accepted(requests, spare, dtype=torch.int32):
    starts = [0, *itertools.accumulate(length for length, _ in requests)]
    kept = [range(s, s + n - r) for s, (n, r) in zip(starts, requests, strict=False)]
    capacity = max(0, sum(map(len, kept)) + spare)
    cu, indices = accepted_rows(
        ints(starts, dtype), ints([r for _, r in requests], dtype), capacity
    )
    assert cu.tolist() == [0, *itertools.accumulate(map(len, kept))]
    assert indices.tolist() == [*itertools.chain(*kept), *[-1] * capacity][:capacity]


def test_the_documented_example(backend):
    cu, indices = accepted_rows(ints([0, 3, 5, 9]), ints([1, 0, 3]), 9)
    assert cu.tolist() == [0, 2, 4, 5]
    assert indices.tolist() == [0, 1, 3, 4, 5, -1, -1, -1, -1]


@given(
    requests=st.lists(st.tuples(st.sampled_from([0, 1, 4, 700]), st.integers(0, 5)), max_size=8),
    spare=st.sampled_from([-3, 0, 1, 600]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_ragged_lengths(backend, requests, spare, dtype):
    check_accepted(requests, spare, dtype)


def test_more_requests_than_a_block(backend):
    check_accepted([(4, index % 5) for index in range(270)], spare=7)


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="num_rejected"):
        accepted_rows(ints([0, 3]), ints([1, 0]), 3)


def step(requests, width, vocab):
    """A tree step: slots point at shuffled rows, and rejected rows hold NaN."""
    torch.manual_seed(0)
    rows = torch.randperm(requests * width, device=DEVICE).view(requests, width).int()
    lengths = (torch.arange(requests, device=DEVICE) % width + 1).int()
    kept = torch.arange(width, device=DEVICE) < lengths[:, None]
    logits = (torch.randn(requests * width, vocab, device=DEVICE) * 3).bfloat16().float()
    logits[rows[0, 0], 3:] = -math.inf  # as a grammar leaves it
    logits[rows[~kept]] = math.nan
    tokens = torch.randint(3, (requests * width,), device=DEVICE).int()
    temperatures = torch.linspace(0.5, 1.5, requests, device=DEVICE)
    candidates = torch.randint(vocab, (requests, 3), device=DEVICE)
    return logits, tokens, temperatures, candidates, Accepted(rows.where(kept, -1), lengths), kept


@pytest.mark.parametrize("k", [0, 6, 70])
@pytest.mark.parametrize("width", [1, 3])
def test_records_of_accepted_rows(backend, k, width):
    shape = (40, width, 151936) if GPU else (3, width, 5003)
    logits, tokens, temperatures, candidates, tree, kept = step(*shape)
    rows = tree.rows[kept].long()
    logits, tokens = (logits[rows], tokens[rows]) if width == 1 else (logits, tokens)
    rows, tree = (rows.sort().values, None) if width == 1 else (rows, tree)
    records = step_records(logits, tokens, Settings(temperatures, k, candidates), tree)[kept]

    request, token = kept.nonzero()[:, 0], tokens[rows, None].long()
    expected = (logits[rows].double() / temperatures[request, None]).log_softmax(1)
    best, order = expected.sort(descending=True, stable=True)
    ranks = (expected > expected.gather(1, token)).sum(1, keepdim=True) + 1
    entropy = torch.special.entr(expected.exp()).sum(1, keepdim=True)
    integers = [0, 2, 4, *range(5 + k, 5 + 2 * k)]
    floats = [word for word in range(records.shape[1]) if word not in integers]
    assert torch.equal(
        records[:, integers].long(), torch.cat([token, order[:, :1], ranks, order[:, :k]], 1)
    )
    values = (
        expected.gather(1, token),
        entropy,
        best[:, :k],
        expected.gather(1, candidates[request]),
    )
    found = records[:, floats].view(torch.float32).double()
    torch.testing.assert_close(found, torch.cat(values, 1), atol=1e-4, rtol=0)


def test_logits_whose_columns_lie_apart(backend):
    logits, tokens, temperatures, candidates, *_ = step(3, 1, 5003)
    settings = Settings(temperatures, 4, candidates)
    found = step_records(logits.T.contiguous().T, tokens, settings)
    assert torch.equal(found, step_records(logits, tokens, settings))


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_step_makes_no_host_sync_and_replays_in_a_graph():
    logits, tokens, temperatures, candidates, tree, kept = step(8, 4, 151936)
    call = logits, tokens, Settings(temperatures, 20, candidates), tree
    step_records(*call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step_records(*call)
    tree.lengths.clamp_(max=2)
    kept[:, 2:] = False
    logits.mul_(2)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = step_records(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(replayed[kept], eager[kept])
