"""Whether the fused kernel can stand in for a model's head, and with which options."""

from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessor, should_apply_lm_head_quant_method
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils.common import use_intel_amx_backend
from torch import Tensor, nn

from sglang_ext.srt.layers import VocabShard
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.managers.abilities import Abilities

_HEAD_METHODS = ("_get_logits", "_compute_lm_head", "_copy_logits_to_buffer")


def is_fusable(processor: LogitsProcessor, head: nn.Module) -> bool:
    """True for a plain weight matrix under SGLang's own arithmetic."""
    weight = getattr(head, "weight", None)
    overridden = any(
        getattr(getattr(processor, name), "__func__", None) is not getattr(LogitsProcessor, name)
        for name in _HEAD_METHODS
    )
    return not (
        overridden
        or weight is None
        or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32)
        or hasattr(head, "apply_lora")
        or should_apply_lm_head_quant_method(head, getattr(head, "quant_method", None))
        or use_intel_amx_backend(head)
        or processor.use_attn_tp_group
        or processor.do_tensor_parallel_all_gather_dp_attn
        or (processor.logit_scale is not None and processor.logit_scale <= 0)
    )


def fused_options(processor: LogitsProcessor, weight: Tensor) -> dict[str, Any]:
    """Options of `fused_logprobs`. There is no bias, since SGLang samples without a head's bias."""
    shard, stored_size = None, len(weight)
    if processor.do_tensor_parallel_all_gather:
        group = get_parallel().tp_group
        shard = VocabShard(group.rank_in_group, lambda part: group.all_gather(part[None], dim=0))
        stored_size *= group.world_size
    return {
        "logit_scale": processor.logit_scale or 1.0,
        "softcap": processor.final_logit_softcapping or None,
        "vocab_size": min(processor.vocab_size, stored_size),
        "shard": shard,
    }


def warm_up(model: nn.Module) -> None:
    if (found := _fusable_head(model)) and fused.runs_kernels(found[1], found[1]):
        fused.warm_up(found[1], **fused_options(*found))


def describe(model: nn.Module, abilities: Abilities) -> str:
    """The path that prompt logprobs take."""
    if abilities.obstacle:
        return f"SGLang's lists, because of {abilities.obstacle}"
    if abilities.deterministic:
        return "SGLang's chunks and arithmetic, because of a deterministic mode"
    if (found := _fusable_head(model)) is None:
        return "SGLang's chunks, because of LoRA, quantisation, DP attention or an overridden head"
    return "fused, in " + (
        "Triton" if fused.runs_kernels(found[1], found[1]) else "blocked PyTorch"
    )


def _fusable_head(model: nn.Module) -> tuple[LogitsProcessor, Tensor] | None:
    """A model names its head `lm_head`, or ties its embedding."""
    for owner in model.modules():
        processor = getattr(owner, "logits_processor", None)
        head = getattr(owner, "lm_head", None)
        if head is None:
            head = getattr(getattr(owner, "model", None), "embed_tokens", None)
        if isinstance(processor, LogitsProcessor) and head is not None:
            return (processor, head.weight) if is_fusable(processor, head) else None
    return None
