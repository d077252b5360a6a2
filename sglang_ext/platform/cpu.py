"""The platform class, and its defaults."""

import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sglang_ext.platform import parallel, slots, speculation

_CHAIN_DRAFTERS = ("STANDALONE", "EAGLE", "EAGLE3", "NEXTN")


class PlainCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def prepare_sglang(self) -> None:
        """Adapt SGLang to the CPU. Every process calls this before it imports a hooked module."""
        from sglang.srt.layers import linear, logits_processor
        from sglang.srt.server_args import add_deterministic_attention_backend_choices

        # On the CPU, SGLang pads heads to fit the ranks. This makes it pad their weights too.
        linear._is_cpu = True
        logits_processor._is_cpu = True  # softcaps in PyTorch
        parallel.allow_dp_attention()
        add_deterministic_attention_backend_choices(["torch_native"])
        # NGRAM imports this module, which needs a GPU driver, for a single function.
        kernels = types.ModuleType("sgl_kernel.speculative")
        vars(kernels)["reconstruct_indices_from_tree_mask"] = speculation.link_tree
        sys.modules.setdefault(kernels.__name__, kernels)
        os.environ.setdefault("SGLANG_NATIVE_MOVE_KV_CACHE", "1")
        os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", "float32")

    def apply_server_args_defaults(self, args: Any) -> None:
        if args.attention_backend in (None, "intel_amx"):
            args.attention_backend = "torch_native"
        if args.dtype == "auto":
            args.dtype = "float32"
        # SGLang would fill most of the memory with its KV pool, and reserve more for a GPU's sake.
        _default(args, max_total_tokens=16384, max_mamba_cache_size=48, mem_fraction_static=0.9)
        args.lora_backend = "torch_native"
        args.sleep_on_idle = True
        _check_speculation(args)
        if args.nnodes == 1 and args.dist_init_addr is None:
            parallel.keep_local()

    def post_load_model(self, model: Any) -> None:
        # Compiling SGLang's small helpers takes a minute of the first request, and gains nothing.
        torch.compiler.set_stance("force_eager")
        # GPT-2 tells its attention layers of all KV heads, rather than of this rank's.
        for layer in model.modules():
            if type(layer).__name__ == "GPT2Attention":
                layer.attn.tp_k_head_num = layer.attn.tp_v_head_num = layer.attn.tp_q_head_num

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("NGRAM", *_CHAIN_DRAFTERS)

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        return slots.for_verify


def _default(args: Any, **values: Any) -> None:
    for name in (name for name in values if getattr(args, name) is None):
        setattr(args, name, values[name])


def _check_speculation(args: Any) -> None:
    if min(args.speculative_accept_threshold_single, args.speculative_accept_threshold_acc) < 1:
        raise ValueError("--speculative-accept-threshold-single and -acc need a GPU.")
    if (args.speculative_algorithm or "").upper() not in _CHAIN_DRAFTERS:
        return
    _default(args, speculative_num_steps=3, speculative_eagle_topk=1)
    _default(args, speculative_num_draft_tokens=args.speculative_num_steps + 1)
    if args.speculative_eagle_topk != 1:
        raise ValueError("On a plain CPU, a draft is a chain: --speculative-eagle-topk 1.")
    if args.speculative_use_rejection_sampling:
        raise ValueError("--speculative-use-rejection-sampling needs a GPU.")
