"""Attention under spans, and over a cache, against float64: the PyTorch path, and the kernel."""

import numpy as np
import pytest
import torch
from support.devices import use_kernels

from sglang_ext.srt.layers.attention import Form, SpanMask, attend, attend_cached

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("rows", "cached", "heads", "kv_heads", "width", "window", "softcap", "sinks"),
    [
        (1, 0, 1, 1, 16, None, None, False), (64, 0, 2, 2, 64, None, None, True),
        (333, 70, 4, 2, 80, None, None, False), (200, 1, 3, 1, 128, None, 2.0, False),
        (333, 70, 2, 1, 64, 100, 3.0, True), (70, 0, 1, 1, 512, 1, None, False),
    ],
)  # fmt: skip
def test_against_a_dense_mask(
    monkeypatch, kernels, rows, cached, heads, kv_heads, width, window, softcap, sinks
):
    use_kernels(monkeypatch, kernels)
    random, own = np.random.default_rng(rows), np.arange(rows)
    reach = np.where(random.random(rows) < 0.02, rows, random.integers(1, 9, rows))
    spans = np.c_[np.tile([[rows // 3], [rows // 2]], cached), [own, np.minimum(own + reach, rows)]]
    torch.manual_seed(0)
    joined = torch.randn(cached + rows, heads + 2 * kv_heads, width, device=DEVICE).half()
    q, k, v = joined.split([heads, kv_heads, kv_heads], 1)  # as a model's are
    q = q[cached:]
    depths, sinks = (
        np.arange(cached + rows),
        torch.randn(heads, device=DEVICE) * 3 if sinks else None,
    )
    form = Form(0.2, window, softcap, sinks)
    found = attend(q, k, v, SpanMask(np.r_[spans, [depths]], rows, DEVICE), form)

    k, v = (part.double().repeat_interleave(heads // kv_heads, 1) for part in (k, v))
    seen = (spans[0] <= own[:, None]) & (own[:, None] < spans[1])
    seen &= cached + own[:, None] - depths <= (window or np.inf)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k).mul(0.2)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    weights = scores.exp() * torch.tensor(seen, device=DEVICE)
    weights /= weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    expected = torch.einsum("hqk,khd->qhd", weights, v)
    torch.testing.assert_close(found.double(), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("block", "heads", "kv_heads", "width", "invariant", "dtype"),
    [
        (4, 4, 2, 128, False, torch.half), (4, 2, 2, 64, True, torch.half),
        (32, 4, 1, 64, False, torch.half), (6, 3, 1, 80, True, torch.half),
        (16, 2, 1, 32, False, torch.float32),
    ],
)  # fmt: skip
def test_blocks_over_a_cache(monkeypatch, kernels, block, heads, kv_heads, width, invariant, dtype):
    use_kernels(monkeypatch, kernels)
    torch.manual_seed(0)
    table = torch.randperm(3 * 1200, device=DEVICE).int().view(3, -1)
    slots, lengths = torch.tensor([[2, 2, 1, 0], [1100, 1100 + block, block, 129]], device=DEVICE)
    keys, values = torch.randn(2, table.numel(), kv_heads, width, device=DEVICE).to(dtype)
    for pool in keys, values:
        pool[table[1, block:]] = torch.nan  # what a row must not read
    q = torch.randn(4, block, heads + 2, width, device=DEVICE).to(dtype)[:, :, :heads]
    found = attend_cached(q, keys, values, table, slots, lengths, 0.2, invariant)

    for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
        k, v = (pool[table[slot, :length]].double() for pool in (keys, values))
        k, v = (part.repeat_interleave(heads // kv_heads, 1) for part in (k, v))
        weights = torch.einsum("qhd,khd->hqk", q[row].double(), k).mul(0.2).softmax(2)
        expected = torch.einsum("hqk,khd->qhd", weights, v)
        torch.testing.assert_close(found[row].double(), expected, atol=4e-3, rtol=0)
    if invariant and kernels:
        alone = attend_cached(q[:1], keys, values, table, slots[:1], lengths[:1], 0.2, invariant)
        assert torch.equal(alone[0], found[0])
