"""Compile every kernel for a card that need not be here, and check it against that card's limits.

The real launchers run on CPU tensors, under a Triton driver that loads and launches nothing. That
shows what compiles and fits, and that serving needs no kernel beyond the warm-up's. It shows
nothing of results or speed.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_ext.srt.layers import (
    accepted_rows,
    attention,
    delta,
    device,
    fused_divergence,
    guidance,
    remasking,
)
from sglang_ext.srt.layers.logprobs import fused
from sglang_ext.srt.layers.logprobs.head import operands
from sglang_ext.srt.layers.logprobs.scan import records
from sglang_ext.srt.layers.thinking import BudgetTable, DraftTree

# Compute capability, and KiB of shared memory for a block, from the CUDA programming guide.
CARDS = {
    "A100": (80, 163), "A10": (86, 99), "L40S": (89, 99), "H200": (90, 227), "B200": (100, 227),
    "RTX5090": (120, 99),
}  # fmt: skip
VOCAB, WIDTH, NODES, BLOCK = 151936, 1024, 4, 4
# The attention of Qwen3, Gemma 2, Gemma 4 and gpt-oss: a head's width, and its form.
HEADS = (
    (128, attention.Form(0.1)), (256, attention.Form(0.1, 4095, 50.0)), (512, attention.Form(1.0)),
    (64, attention.Form(0.1, 127, None, torch.zeros(8))),
)  # fmt: skip


class Usage(NamedTuple):
    registers: int
    stack_bytes: int
    shared_kib: int


class AbsentCard:
    """A Triton driver. Triton itself refuses a kernel that the card has no memory for."""

    def __init__(self, capability: int, shared_kib: int) -> None:
        self.capability, self.shared_bytes, self.utils = capability, shared_kib << 10, self
        self.loaded: dict[str, list[Usage]] = defaultdict(list)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self.shared_bytes}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[int, ...]:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.check_output(command, text=True)
        registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
        self.loaded[name].append(Usage(registers, stack, -(-shared // 1024)))
        return 1, 1, registers, stack // 4, 65536 // registers

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *call: None


def canvas() -> remasking.Canvas:
    return remasking.Canvas(torch.zeros(65, 4100, dtype=torch.int32), BLOCK, 7, 64)


def attend_blocks(rows: int, block: int, width: int, dtype: torch.dtype) -> None:
    q, pool = (torch.empty(*shape, width, dtype=dtype) for shape in ((rows, block, 8), (9, 2)))
    slots = torch.zeros(rows, dtype=torch.int64)
    attention.attend_cached(q, pool, pool, canvas().table, slots, slots, 1.0)


def delta_layer(weight: torch.Tensor) -> delta.Layer:
    return delta.Layer(weight.new_empty(8192, 4), None, torch.empty(32), torch.empty(32), 128, 128)


def warm_up(weight: torch.Tensor, options: dict[str, Any], table: BudgetTable) -> None:
    fused.warm_up(weight, **options)
    records.warm_up(VOCAB, "cpu", speculative=True)
    for width, form in HEADS:
        attention.warm_up(8, 2, width, form, weight.dtype, weight.device)
    delta.warm_up(delta_layer(weight), weight.dtype)
    guidance.warm_up(VOCAB, "cpu")
    table.warm_up(VOCAB, NODES)
    accepted_rows(torch.zeros(2, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), 1)
    canvas().warm_up(VOCAB)
    for block, width in (BLOCK, 128), (32, 128), (32, 256):
        for rows in 1, 256:
            attend_blocks(rows, block, width, weight.dtype)


def train(weight: torch.Tensor, options: dict[str, Any], rows: int, vocab: int) -> None:
    """A trainer has no warm-up: its first step compiles what its later ones need."""
    hidden = weight[:rows].clone().requires_grad_()
    options = {name: x[:vocab] if name == "bias" else x for name, x in options.items()}
    targets, weight = torch.zeros(rows, dtype=torch.int64), weight[:vocab]
    fused.fused_logprobs(hidden, weight, targets, **options).logprobs.sum().backward()
    options |= {f"teacher_{name}": value for name, value in options.items()}
    for width, teachers in (WIDTH, 4 * WIDTH), (32, 32):
        student, teacher = (hidden[:, :width], weight[:, :width]), weight.new_empty(vocab, teachers)
        found = fused_divergence(*student, teacher[:rows], teacher, **options)
        found.forward_kl.sum().backward()


def score(weight: torch.Tensor, options: dict[str, Any]) -> None:
    shapes = (
        (1, 1),
        (16, 0),
        (33, 16),
        (256, 7),
        (257, 1),
        (320, 0),
        (699, 9),
        (600, 200),
        (699, 1024),
    )
    for (rows, k), extras in itertools.product(shapes, (False, True)):
        ids = torch.zeros(rows + k + 1, dtype=torch.int64)[1:]  # not aligned
        fused.fused_logprobs(
            weight[:rows], weight, ids[:rows], k, torch.ones(rows + 1)[1:] if extras else 1.0,
            candidate_ids=ids[:k], return_entropy=extras, **options,
        )  # fmt: skip


def pack(weight: torch.Tensor) -> None:
    for rows, (width, form) in itertools.product((1, 16, 333), HEADS):
        q, k, v = weight.new_empty(rows, 12, width).split([8, 2, 2], 1)
        spans = np.arange(rows) + np.array([[0], [1], [0]])
        attention.attend(q, k, v, attention.SpanMask(spans, rows, weight.device), form)
        x, a, b = weight.new_empty(rows, 8192 + 64).split([8192, 32, 32], 1)
        tree = delta.Tree(np.r_[:99, 50:300][:rows], 4, 9, weight.device)
        delta.gated_delta(x, a, b, delta_layer(weight), tree)


def decode(table: BudgetTable, requests: int, k: int) -> None:
    def integers(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.zeros(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)

    logits, jobs = torch.empty(requests * NODES, VOCAB), integers(requests, 3)
    kept = records.Accepted(
        integers(requests, NODES, dtype=torch.int32), integers(requests, dtype=torch.int32)
    )
    asked = records.Settings(torch.ones(requests), k, integers(requests, k))
    for dtype in torch.int32, torch.int64:
        records.step_records(logits[:requests], integers(requests, dtype=dtype), asked)
        records.step_records(logits, integers(len(logits), dtype=dtype), asked, kept)

    guidance.mix_pairs(logits, integers(requests, 2), torch.ones(requests))

    table.force(logits[:requests], integers(requests), jobs)
    links = integers(requests, NODES)
    table.force(logits, integers(len(logits)), jobs, DraftTree(links, links))
    table.commit(jobs, *kept)

    blocks = canvas()
    blocks.step(blocks.lay_out(requests), torch.empty(requests * BLOCK, VOCAB))


def take_gpu_paths(card: AbsentCard) -> None:
    """Make the layers treat CPU tensors as that card's."""
    sizes = SimpleNamespace(
        major=card.capability // 10,
        multi_processor_count=128,
        shared_memory_per_block_optin=card.shared_bytes,
    )
    with patch("torch.cuda.get_device_properties", return_value=sizes):
        tiling = operands.tiling(torch.device("cuda"))
    triton.runtime.driver.set_active(card)
    for module, name, value in (
        (device, "KERNEL_DEVICES", {"cpu"}),
        (operands, "tiling", lambda _: tiling),
        (fused, "_float32_matmul", lambda rows, weight: torch.empty(len(rows), len(weight))),
    ):
        patch.object(module, name, value).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=CARDS)
    parser.add_argument("--softcap", action="store_true", help="a head with a softcap and a bias")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    args = parser.parse_args()
    take_gpu_paths(card := AbsentCard(*CARDS[args.card]))
    weight = torch.empty(VOCAB, WIDTH, dtype=getattr(torch, args.dtype))
    options = {"softcap": 30.0, "bias": weight.new_empty(VOCAB)} if args.softcap else {}
    table = BudgetTable(64, "cpu")

    warm_up(weight, options, table)
    train(weight, options, 16, 512)
    print(f"{args.card}, Triton {triton.__version__}")
    print("\n| Kernel | Variants | Most registers | Most stack, bytes | Most shared memory, KiB |")
    print("|---" * 5 + "|")
    for name, variants in card.loaded.items():
        cells = name, len(variants), *map(max, zip(*variants, strict=True))
        print("|", " | ".join(map(str, cells)), "|")

    card.loaded.clear()
    score(weight, options)
    train(weight, options, 1, 777)
    pack(weight)
    for requests, k in (1, 1), (3, 0), (16, 16), (33, 200):
        decode(table, requests, k)
        attend_blocks(requests, BLOCK, 128, weight.dtype)
    if card.loaded:
        raise SystemExit(f"\nThe warm-up left out variants of {', '.join(card.loaded)}")
    print("\nNo kernel compiles after the warm-up.")


if __name__ == "__main__":
    main()
