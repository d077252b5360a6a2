"""`accepted_rows` and a decoding step's records, against plain Python and float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_ext.srt.layers import accepted_rows
from sglang_ext.srt.layers.logprobs import accepted, fused
from sglang_ext.srt.layers.logprobs.records import Accepted, StepScorer

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's overflows


@pytest.fixture(params=["torch", "kernels"])
def backend(request, monkeypatch):
    chosen = accepted._with_torch if request.param == "torch" else accepted._with_kernel
    monkeypatch.setattr(accepted, "_with_torch", chosen)
    monkeypatch.setattr(accepted, "_with_kernel", chosen)
    monkeypatch.setattr(fused, "has_kernels", lambda *_: request.param == "kernels")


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


def test_the_kernel_also_takes_counts_of_kept_rows():
    starts, cu, indices = ints([0, 4, 8, 12]), ints([9] * 4), ints([9] * 8)
    accepted._launch(starts, ints([2, 0, 4]), cu, indices, counts_kept=True)
    assert cu.tolist() == [0, 2, 2, 6] and indices.tolist() == [0, 1, 8, 9, 10, 11, -1, -1]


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
    scorer = StepScorer(temperatures, k, candidates)
    scorer(logits.nan_to_num(), tokens)  # an earlier step of another form leaves nothing behind
    tape = torch.full((3, *kept.shape, 8 + 2 * k), -7, dtype=torch.int32, pin_memory=GPU)
    inputs = (logits[rows], tokens[rows], None) if width == 1 else (logits, tokens, tree)
    records = scorer(*inputs, tape, turn=1)[kept]
    assert torch.equal(records.cpu(), tape[1, kept.cpu()]) and (tape[::2] == -7).all()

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


def test_a_greedy_step_finds_its_own_tokens(backend):
    logits, _, temperatures, candidates, *_ = step(3, 1, 151936 if GPU else 5003)
    logits[1, [4099, 70, 4500]] = 50
    best, scorer = logits.argmax(1), StepScorer(temperatures, 4, candidates)
    expected, tokens = scorer(logits, best).clone(), torch.full_like(best, -1)
    for _ in range(2):
        assert torch.equal(scorer(logits, tokens, greedy=True), expected)
    assert torch.equal(tokens, best) and tokens[1] == 70


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_step_makes_no_host_sync_and_replays_in_a_graph():
    logits, tokens, temperatures, candidates, tree, kept = step(8, 4, 151936)
    captured, fresh = (StepScorer(temperatures, 20, candidates) for _ in range(2))
    captured(logits, tokens, tree)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = captured(logits, tokens, tree)
    tree.lengths.clamp_(max=2)
    kept[:, 2:] = False
    logits.mul_(2)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = fresh(logits, tokens, tree)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(replayed[kept], eager[kept])
