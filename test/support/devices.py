"""Choosing between the Triton kernels and their PyTorch twins, on whichever device is here."""

from sglang_ext.srt.layers import device


def use_kernels(monkeypatch, kernels):
    monkeypatch.setattr(device, "KERNEL_DEVICES", {"cuda", "cpu"} if kernels else set())
