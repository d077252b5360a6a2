"""Gated delta over a tree, against each sequence's own recurrence in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.devices import use_kernels
from torch.nn.functional import silu, softplus

from sglang_ext.srt.layers.delta import Layer, Tree, gated_delta

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def depths_of(branches):
    """Each branch keeps at most so many tokens of the one before, and adds so many."""
    depths = []
    for kept, added in branches:
        kept = min(kept, depths[-1] + 1 if depths else 0)
        depths += range(kept, kept + added)
    return np.array(depths)


def paths_of(depths):
    path = []
    for token, depth in enumerate(depths):
        path = [*path[:depth], token]
        yield path


def token_by_token(x, a, b, layer, depths):
    x, a, b, weight, bias, log_rate, time_bias = (t.double().cpu() for t in (x, a, b, *layer[:4]))
    (heads, _, width), states, found = layer.state_shape, {}, []
    for path in paths_of(depths):
        token, recent = path[-1], path[-weight.shape[1] :]
        mixed = silu((x[recent].T * weight[:, -len(recent) :]).sum(1) + bias)
        keys, v = mixed.tensor_split([2 * layer.key_heads * width])
        keys = keys.view(2, -1, width).repeat_interleave(heads // layer.key_heads, 1)
        q, k = keys / (keys.square().sum(2, keepdim=True) + 1e-6).sqrt()
        state = states[path[-2]] if path[1:] else x.new_zeros(layer.state_shape)
        state = state * (-log_rate.exp() * softplus(a[token] + time_bias)).exp()[:, None, None]
        lacking = v.view(heads, -1) - torch.einsum("hvk,hk->hv", state, k)
        states[token] = state + torch.einsum("h,hv,hk->hvk", b[token].sigmoid(), lacking, k)
        found.append(torch.einsum("hvk,hk->hv", states[token], q) / width**0.5)
    return torch.stack(found)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize(
    ("branches", "most_states", "key_heads", "heads", "key_width", "value_width", "offset"),
    [
        ([(0, 1)], 9, 1, 1, 16, 16, 0),
        ([(0, 105), (104, 3), (70, 5), (72, 1), (33, 40), (5, 2), (0, 9)], 9, 1, 2, 128, 128, 0),
        ([(0, 105), (104, 3), (70, 5), (33, 4)], 1, 2, 2, 24, 72, 0),
        ([(0, 70), (40, 20)], 9, 1, 1, 32, 32, 5),  # all keys are nearly equal
    ],
)
def test_values(
    monkeypatch, kernels, branches, most_states, key_heads, heads, key_width, value_width, offset
):
    use_kernels(monkeypatch, kernels)
    torch.manual_seed(0)
    depths, channels = depths_of(branches), 2 * key_heads * key_width + heads * value_width
    joined = torch.randn(len(depths), channels + 2 * heads, device=DEVICE).half()
    x, a, b = joined.split([channels, heads, heads], 1)  # as a model's are
    weight, bias = (torch.randn(channels, *more, device=DEVICE).half() / 2 for more in ([4], []))
    rates = torch.linspace(-5, 3, heads, device=DEVICE)  # states that last, and that fade at once
    layer = Layer(weight, bias + offset, rates, torch.randn_like(rates), key_width, value_width)
    found = gated_delta(x, a, b + offset, layer, Tree(depths, 4, most_states, DEVICE))
    expected = token_by_token(x, a, b + offset, layer, depths)
    torch.testing.assert_close(
        found.double().cpu(), expected, atol=3e-3 * expected.abs().max(), rtol=0
    )


@given(
    st.lists(st.tuples(st.integers(0, 200), st.integers(1, 90)), min_size=1, max_size=30),
    st.integers(0, 9),
)
def test_each_token_is_written_once_from_its_own_path(branches, most_states):
    depths = depths_of(branches)
    tree, paths = Tree(depths, 4, most_states, torch.device("cpu")), list(paths_of(depths))
    assert tree.history.T.tolist() == [([-1] * 3 + path)[-4:] for path in paths]
    saved, written = {-1: []}, []
    for level in np.split(tree.host_jobs, np.cumsum(tree.levels)[:-1]):
        before = dict(saved)
        for start, stop, own, source, target in level.tolist():
            path = before[source] + (rows := tree.rows[start:stop].tolist())
            assert path == paths[rows[-1]]
            written += [row for row in rows if row >= own]
            saved |= {target: path} if target >= 0 else {}
    assert sorted(written) == list(range(len(depths)))
    assert len(saved) - 1 == tree.states <= most_states
