"""Attention under spans against float64: the PyTorch path, and the kernel."""

import numpy as np
import pytest
import torch
from support.devices import use_kernels

from sglang_ext.srt.layers.attention import SpanMask, attend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("rows", "cached", "heads", "kv_heads", "width"),
    [(1, 0, 1, 1, 16), (64, 0, 2, 2, 64), (333, 70, 4, 2, 80), (200, 1, 3, 1, 128)],
)
def test_against_a_dense_mask(monkeypatch, kernels, rows, cached, heads, kv_heads, width):
    use_kernels(monkeypatch, kernels)
    random, own = np.random.default_rng(rows), np.arange(rows)
    reach = np.where(random.random(rows) < 0.02, rows, random.integers(1, 9, rows))
    spans = np.c_[np.tile([[rows // 3], [rows // 2]], cached), [own, np.minimum(own + reach, rows)]]
    torch.manual_seed(0)
    joined = torch.randn(cached + rows, heads + 2 * kv_heads, width, device=DEVICE).half()
    q, k, v = joined.split([heads, kv_heads, kv_heads], 1)  # as a model's are
    q = q[cached:]
    found = attend(q, k, v, SpanMask(spans, rows, DEVICE), 0.2)

    k, v = (part.double().repeat_interleave(heads // kv_heads, 1) for part in (k, v))
    seen = torch.tensor((spans[0] <= own[:, None]) & (own[:, None] < spans[1]), device=DEVICE)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k).mul(0.2).where(seen, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(2), v)
    torch.testing.assert_close(found.double(), expected, atol=4e-3, rtol=0)
