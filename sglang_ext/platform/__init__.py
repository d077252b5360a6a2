"""SGLang on a plain CPU: no AMX, no sgl-kernel, no flag."""

import os
from importlib.util import find_spec

from sglang_ext.srt import compat


def activate() -> str | None:
    """The platform's class, or None wherever SGLang has an accelerator or its own CPU engine."""
    import torch

    if compat.mismatch():
        return None
    if os.environ.get("SGLANG_PLATFORM") != "sglang_ext":
        own_engine = os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
        vendor = any(map(find_spec, ("torch_npu", "torch_musa", "torch_xla", "habana_frameworks")))
        if own_engine or vendor or torch.accelerator.is_available():
            return None
    return "sglang_ext.platform.cpu.PlainCpuPlatform"
