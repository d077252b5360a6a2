"""Mixing pairs of rows: PyTorch, and the kernel (interpreted without a GPU), against float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.devices import use_kernels

from sglang_ext.srt.layers.guidance import mix_pairs

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's infinities


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    use_kernels(monkeypatch, request.param == "triton")


@given(
    st.permutations(range(7)),
    st.lists(st.floats(0, 100, width=32), min_size=1, max_size=3),
    st.sampled_from([5, 2048, 4099]),
)
def test_pairs_are_mixed_in_place(backend, rows, scales, vocab):
    torch.manual_seed(0)
    logits = (torch.randn(7, vocab + 3, device=DEVICE) * 4)[:, :vocab]
    before, pairs = (
        logits.double(),
        torch.tensor(rows[: 2 * len(scales)], device=DEVICE).view(-1, 2),
    )
    mix_pairs(logits, pairs, torch.tensor(scales, device=DEVICE))
    for (cond, uncond), scale in zip(pairs.tolist(), scales, strict=True):
        c, u = before[cond].log_softmax(0), before[uncond].log_softmax(0)
        expected = (u + scale * (c - u)).log_softmax(0)
        torch.testing.assert_close(
            logits[cond].double().log_softmax(0), expected, atol=1e-3, rtol=0
        )
    untouched = [row for row in range(7) if row not in pairs[:, 0]]
    assert torch.equal(logits[untouched].double(), before[untouched])


def test_a_token_that_is_ruled_out_makes_no_nan(backend):
    logits = torch.tensor(
        [[-math.inf, -math.inf, 1, 2], [-math.inf, 0, -math.inf, 1]], device=DEVICE
    )
    mix_pairs(logits, torch.tensor([[0, 1]], device=DEVICE), torch.tensor([3.0], device=DEVICE))
    assert logits[0].tolist() == [-math.inf, -math.inf, 1, 4]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_no_host_sync():
    logits, pairs = torch.randn(2, 151936, device=DEVICE), torch.arange(2, device=DEVICE)[None]
    torch.cuda.set_sync_debug_mode("error")
    try:
        mix_pairs(logits, pairs, logits.new_zeros(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(logits[0], logits[1])
