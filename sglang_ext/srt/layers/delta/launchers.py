"""`gated_delta`: one launch for the convolution, and one for each level of the tree."""

import numpy as np
import torch
from torch import Tensor

from sglang_ext.srt.layers.delta import reference
from sglang_ext.srt.layers.delta.reference import Layer
from sglang_ext.srt.layers.delta.tree import Tree
from sglang_ext.srt.layers.device import ceil_div, has_kernels, power_of_two

_TOKENS, _CHANNELS, _VALUES = 16, 256, 64


def gated_delta(x: Tensor, a: Tensor, b: Tensor, layer: Layer, tree: Tree) -> Tensor:
    """Return [N, heads, V] from the channels `x` [N, C] and the gates `a` and `b` [N, heads]."""
    if not has_kernels(x.device) or x.dtype == torch.float32:
        return reference.gated_delta(x, a, b, layer, tree)
    from sglang_ext.srt.layers.delta.kernels import convolve, recur

    x, a, b = (part if part.stride(1) == 1 else part.contiguous() for part in (x, a, b))
    (count, channels), (heads, value_width, key_width) = x.shape, layer.state_shape
    mixed, out = x.new_empty(x.shape), x.new_empty(count, heads, value_width)
    convolve[ceil_div(count, _TOKENS), ceil_div(channels, _CHANNELS)](
        x, layer.conv_weight.contiguous(), layer.conv_bias, tree.history, mixed, count, x.stride(0),
        CHANNELS=channels, WIDTH=len(tree.history), ROWS=_TOKENS, COLUMNS=_CHANNELS,
    )  # fmt: skip
    states, first = x.new_empty(max(1, tree.states), *layer.state_shape, dtype=torch.float32), 0
    for jobs in tree.levels:
        recur[(jobs * heads * ceil_div(value_width, _VALUES),)](
            mixed, a, b, layer.log_rate, layer.time_bias, states, out, tree.rows, tree.jobs, first,
            a.stride(0), b.stride(0), reference.NORM_EPSILON, KEY_HEADS=layer.key_heads,
            HEADS=heads, K=key_width, V=value_width, PADDED=power_of_two(key_width, 16),
            VALUES=_VALUES, num_warps=4, num_stages=1,
        )  # fmt: skip
        first += jobs
    return out


def warm_up(layer: Layer, dtype: torch.dtype) -> None:
    (channels, width), device = layer.conv_weight.shape, layer.conv_weight.device
    x, a = (torch.zeros(2, n, dtype=dtype, device=device) for n in (channels, len(layer.log_rate)))
    gated_delta(x, a, a, layer, Tree(np.arange(2), width, 1, device))
