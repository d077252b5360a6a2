"""SGLang on a plain CPU: no AMX, no sgl-kernel, no flag."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path

from sglang_ext.srt import compat

PCI_DEVICES = Path("/sys/bus/pci/devices")
logger = logging.getLogger(__name__)
_WARNED = "SGLANG_EXT_WARNED_OF_CPU"  # SGLang's other processes inherit it


def activate() -> str | None:
    """Return the platform's class name, or None if SGLang has an accelerator or a CPU engine."""
    import torch

    if compat.mismatch():
        return None
    if os.environ.get("SGLANG_PLATFORM") != "sglang_ext":
        own_engine = os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
        vendor = any(map(find_spec, ("torch_npu", "torch_musa", "torch_xla", "habana_frameworks")))
        if own_engine or vendor or torch.accelerator.is_available():
            return None
        if _has_nvidia_card() and not os.environ.get(_WARNED):
            os.environ[_WARNED] = "1"
            logger.warning(
                "This host has an NVIDIA GPU that PyTorch cannot use, so sglang-ext runs SGLang on "
                "the CPU. Check the driver, or set SGLANG_PLATFORM=sglang_ext to choose the CPU."
            )
    return "sglang_ext.platform.cpu.PlainCpuPlatform"


def _has_nvidia_card() -> bool:
    """Whether the PCI bus lists an NVIDIA card, as it does even when the driver fails to load."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    cards = (((card / "vendor"), (card / "class")) for card in PCI_DEVICES.glob("*"))
    return any(v.read_text().strip() == "0x10de" and c.read_text()[:4] == "0x03" for v, c in cards)
