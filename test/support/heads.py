"""Inputs of a head, its logprobs in float64, and ranks that share its vocabulary."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_ext.srt.layers import VocabShard
from sglang_ext.srt.layers.logprobs.head import operands

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
gpu_only = pytest.mark.skipif(not GPU, reason="needs a GPU")


def sweep_as_before_hopper(monkeypatch):
    monkeypatch.setattr(operands, "tiling", lambda _: (108 if GPU else 4, operands.PLAIN_SWEEP))


def inputs(rows, width, vocab, seed=0, levels=None, dtype=torch.float16):
    """With `levels`, values lie on a grid: every sum is exact, and logits tie."""
    generator = torch.Generator(DEVICE).manual_seed(seed)

    def draw(count):
        if levels is None:
            return torch.randn(count, width, generator=generator, device=DEVICE) * 2 / width**0.25
        grid = torch.randint(
            -levels, levels + 1, (count, width), generator=generator, device=DEVICE
        )
        return grid / levels

    targets = torch.randint(vocab, (rows,), generator=generator, device=DEVICE)
    return draw(rows).to(dtype), draw(vocab).to(dtype), targets


def reference(hidden, weight, temperature=1.0, bias=None, logit_scale=1.0, softcap=None):
    logits = hidden.double() @ weight.double().T
    logits = (logits if bias is None else logits + bias) * logit_scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    heat = torch.as_tensor(temperature, device=DEVICE, dtype=torch.float64).view(-1, 1)
    return (logits / heat).log_softmax(1)


def on_ranks(count, work, most_values=math.inf):
    """`work(shard)` of each rank, as threads that take turns."""
    turn, barrier, parts = threading.Lock(), threading.Barrier(count, timeout=120), [None] * count

    def run(rank):
        def all_gather(tensor):
            assert tensor.numel() < most_values
            parts[rank] = tensor
            turn.release()
            barrier.wait()
            whole = torch.stack(parts)
            barrier.wait()
            turn.acquire()
            return whole

        # One thread would run all ranks' backward passes on a GPU, and wait for itself.
        with turn, torch.autograd.set_multithreading_enabled(False):
            return work(VocabShard(rank, all_gather))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
