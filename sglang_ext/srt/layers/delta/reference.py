"""The PyTorch twins of `kernels.py`. The CPU platform decodes with them too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from sglang_ext.srt.layers.delta.tree import Tree

_CHUNK = 64
NORM_EPSILON = 1e-6


class Layer(NamedTuple):
    """A token's channels are its queries, keys and values. Several value heads may share a key."""

    conv_weight: Tensor  # [channels, width of the convolution]
    conv_bias: Tensor | None
    log_rate: Tensor  # [value heads], the checkpoint's `A_log`
    time_bias: Tensor  # [value heads], its `dt_bias`
    key_width: int
    value_width: int

    @classmethod
    def of(cls, layer: Any) -> "Layer":
        """Return the weights of SGLang's `RadixLinearAttention`."""
        weights = layer.conv_weights, layer.bias, layer.A_log, layer.dt_bias
        return cls(*weights, layer.head_k_dim, layer.head_v_dim)

    @property
    def key_heads(self) -> int:
        values = len(self.log_rate) * self.value_width
        return (len(self.conv_weight) - values) // (2 * self.key_width)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return len(self.log_rate), self.value_width, self.key_width


def convolve(windows: Tensor, layer: Layer) -> Tensor:
    """Return the channels of each token, from `windows` [N, channels, width] that end with it."""
    mixed = (windows.float() * layer.conv_weight).sum(2)
    return silu(mixed if layer.conv_bias is None else mixed + layer.conv_bias)


def recur(x: Tensor, a: Tensor, b: Tensor, layer: Layer, state: Tensor) -> Tensor:
    """Return the output [N, heads, V] of one convolved sequence, and advance `state` in place."""
    (heads, _, width), key_heads = state.shape, layer.key_heads
    keys, values = x.float().tensor_split([2 * key_heads * width], 1)
    keys = keys.reshape(len(x), 2, key_heads, width).repeat_interleave(heads // key_heads, 2)
    keys = keys * (keys.square().sum(3, keepdim=True) + NORM_EPSILON).rsqrt()
    gates = -layer.log_rate.float().exp() * softplus(a.float() + layer.time_bias)
    parts = *keys.unbind(1), values.reshape(len(x), heads, -1), gates, b.float().sigmoid()
    outputs = []
    for chunk in zip(*(part.split(_CHUNK) for part in parts), strict=True):
        q, k, v, gate, beta = (part.transpose(0, 1) for part in chunk)
        total, beta = gate.cumsum(1)[..., None], beta[..., None]
        decay, kept = (total - total.mT).tril().exp().tril(), total.exp()
        # Each token writes what the state lacks of its value, after the earlier ones have written.
        lacking, overlaps = beta * (v - kept * k @ state.mT), beta * decay * (k @ k.mT)
        writes = torch.linalg.solve_triangular(overlaps, lacking, upper=False, unitriangular=True)
        outputs.append(kept * q @ state.mT + decay * (q @ k.mT) @ writes)
        state.mul_(kept[:, -1:]).add_(writes.mT @ (k * decay[:, -1:].mT))
    return torch.cat(outputs, 1).transpose(0, 1) * width**-0.5


def gated_delta(x: Tensor, a: Tensor, b: Tensor, layer: Layer, tree: Tree) -> Tensor:
    padded = torch.cat([x, x.new_zeros(1, x.shape[1])])
    mixed = convolve(padded[tree.history].permute(1, 2, 0), layer)
    states = mixed.new_zeros(tree.states + 1, *layer.state_shape)  # the last stays zero
    out = x.new_empty(len(x), *layer.state_shape[:2])
    for start, stop, own, source, target in tree.host_jobs.tolist():
        rows, state = tree.rows[start:stop], states[source].clone()
        found = recur(mixed[rows], a[rows], b[rows], layer, state)
        out[rows[rows >= own]] = found[rows >= own].to(out.dtype)
        if target >= 0:
            states[target] = state
    return out
