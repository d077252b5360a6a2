"""SGLang's PyTorch LoRA backend, without pinned memory and with a right `lm_head`.

The head sees fewer rows than the other layers. SGLang's backend still assigns adapters to its rows
as if it saw the full batch, which mixes up the requests' adapters.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sglang_ext.srt.compat.api import get_lm_head_pruned_lens


class _NoPinning(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def without_pinning(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _NoPinning():
        return original(*args, **kwargs)


def prepare_batch(
    original: Any, backend: Any, forward_batch: Any, weight_indices: Any, *args: Any, **kwargs: Any
) -> None:
    without_pinning(original, backend, forward_batch, weight_indices, *args, **kwargs)

    def routing(adapters: list[int], lengths: list[int]) -> Any:
        return dataclasses.replace(
            backend.batch_info,
            weight_indices_cpu=torch.tensor(adapters),
            seg_lens_cpu=torch.tensor(lengths),
            expected_tokens=sum(lengths),
        )

    backend.lm_head_batch_info = backend.lm_head_pass_batch_infos = None
    if (lengths := get_lm_head_pruned_lens(forward_batch)) is not None:
        backend.lm_head_batch_info = routing(weight_indices, lengths)
        if (passes := backend._get_lm_head_pass_segments(weight_indices, lengths)) is not None:
            backend.lm_head_pass_batch_infos = [routing(*segments) for segments in passes]


def route(
    original: Any, backend: Any, *args: Any, pruned_batch_info: Any = None, **kwargs: Any
) -> Any:
    whole = backend.batch_info
    backend.batch_info = pruned_batch_info or whole
    try:
        return original(backend, *args, **kwargs)
    finally:
        backend.batch_info = whole
