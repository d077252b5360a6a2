"""Whether the fused kernel can stand in for a model's head, and with which options."""

from typing import Any

import torch
from torch import nn

from sglang_ext.srt.compat import api
from sglang_ext.srt.compat.api import LogitsProcessor
from sglang_ext.srt.layers import VocabShard
from sglang_ext.srt.layers.logprobs import chunks, fused
from sglang_ext.srt.managers.scheduler.capabilities import Capabilities


def is_fusable(processor: LogitsProcessor, head: nn.Module) -> bool:
    """True for a plain weight matrix under SGLang's own arithmetic."""
    weight = getattr(head, "weight", None)
    overridden = any(
        getattr(getattr(processor, name), "__func__", None) is not getattr(LogitsProcessor, name)
        for name in api.HEAD_METHODS
    )
    return not (
        overridden
        or weight is None
        or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32)
        or hasattr(head, "apply_lora")
        or api.should_apply_lm_head_quant_method(head, getattr(head, "quant_method", None))
        or api.use_intel_amx_backend(head)
        or api.has_own_layout(processor, head)
        or processor.do_tensor_parallel_all_gather_dp_attn
        or (processor.logit_scale is not None and processor.logit_scale <= 0)
    )


def fused_options(processor: LogitsProcessor, head: Any) -> dict[str, Any]:
    """Return the keywords of `fused_logprobs` for this head."""
    shard, stored_size = None, len(head.weight)
    if processor.do_tensor_parallel_all_gather:
        parallel = api.get_parallel()
        group = parallel.attn_tp_group if processor.use_attn_tp_group else parallel.tp_group
        shard = VocabShard(group.rank_in_group, lambda part: group.all_gather(part[None], dim=0))
        stored_size *= group.world_size
    return {
        "bias": getattr(head, "bias", None),
        "logit_scale": processor.logit_scale or 1.0,
        "softcap": processor.final_logit_softcapping or None,
        "vocab_size": min(api.live_vocab_size(processor), stored_size),
        "shard": shard,
    }


def warm_up(model: nn.Module) -> None:
    if (found := _fusable_head(model)) and chunks.runs_kernels(*[found[1].weight] * 2):
        fused.warm_up(found[1].weight, **fused_options(*found))


def describe(model: nn.Module, capabilities: Capabilities) -> str:
    """Return the path that prompt logprobs take."""
    if capabilities.logprob_conflict:
        return f"SGLang's lists, because of {capabilities.logprob_conflict}"
    if capabilities.deterministic:
        return "SGLang's chunks and arithmetic, because of a deterministic mode"
    if capabilities.pipelined:
        return "on the last pipeline stage, fused if it is a plain matrix"
    if (found := _fusable_head(model)) is None:
        return (
            "SGLang's chunks, because of LoRA, quantisation, --lm-head-vp-size, an overridden "
            "head, or DP attention without --enable-dp-lm-head"
        )
    weight = found[1].weight
    return f"fused, in {'Triton' if chunks.runs_kernels(weight, weight) else 'blocked PyTorch'}"


def _fusable_head(model: nn.Module) -> tuple[LogitsProcessor, Any] | None:
    """A model names its head `lm_head`, or ties its embedding."""
    for owner in model.modules():
        processor = getattr(owner, "logits_processor", None)
        head = getattr(owner, "lm_head", None)
        if head is None:
            head = getattr(getattr(owner, "model", None), "embed_tokens", None)
        if isinstance(processor, LogitsProcessor) and head is not None:
            return (processor, head) if is_fusable(processor, head) else None
    return None
