"""The fused head on a GPU, beside the bare matmul, SGLang's path and torch.compile."""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from benchmark import Targets, header, interleaved_ms, row
from torch import Tensor

from sglang_ext.srt.layers import fused_logprobs

HEADS = [(1024, 151936), (2048, 151936), (4096, 128256)]
ROWS = 8192
# k: the most time, in bare matmuls, and the most scratch memory, in MiB.
LIMITS = {0: (1.08, 128), 5: (1.20, 256), 20: (1.20, 256), 128: (1.40, 256)}
EXTRAS: dict[str, Any] = {"return_entropy": True, "return_ranks": True}

Inputs = tuple[Tensor, Tensor, Tensor]


def make_inputs(rows: int, width: int, vocab: int, skewed: bool) -> Inputs:
    """Logits of deviation 2. Skewed ones add Zipf's law over the ids, which targets follow too."""
    hidden = torch.randn(rows, width, device="cuda")
    weight = torch.randn(vocab, width, device="cuda") * (2 / width**0.5)
    prior = torch.ones(vocab, device="cuda")
    if skewed:
        prior = torch.arange(1, vocab + 1, device="cuda") ** -1.5
        hidden[:, 0], weight[:, 0] = 8, (prior.log() + 15) / 8
    return hidden.bfloat16(), weight.bfloat16(), torch.multinomial(prior, rows, replacement=True)


def sglang_path(inputs: Inputs, k: int) -> Callable[[], Any]:
    """SGLang's own processor, on one request. It ends in Python lists when k is above 0."""
    from sglang.srt.layers.logits_processor import LogitsMetadata
    from sglang.srt.layers.logprob_processor import InputLogprobProcessor
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    hidden, weight, targets = inputs
    rows = len(hidden)
    indices = torch.arange(rows, device="cuda")
    metadata = LogitsMetadata(
        ForwardMode.EXTEND,
        extend_return_top_logprob=k > 0,
        top_logprobs_nums=[k],
        extend_logprob_pruned_lens_cpu=[rows],
        extend_input_logprob_token_ids_gpu=targets,
        sample_indices_cpu=[rows - 1],
        input_logprob_indices_cpu=list(range(rows)),
    )

    def get_logits(states: Tensor, *_: object, **__: object) -> Tensor:
        return (states @ weight.T).float()

    processor = InputLogprobProcessor(len(weight))
    arguments = hidden, indices[-1:], indices, [0] * rows, None, get_logits, metadata
    return lambda: processor.forward(*arguments)[0]


@torch.compile(dynamic=True)
def compiled(hidden: Tensor, weight: Tensor, targets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    logits = hidden @ weight.T
    log_sum = logits.float().logsumexp(1, keepdim=True)
    top = logits.topk(k).values if k else logits[:, :0]
    return logits.gather(1, targets[:, None]) - log_sum, top - log_sum


def largest_error(inputs: Inputs, k: int) -> float:
    """Ours against float32, on values and on what the ids stand for. The rivals must agree too."""
    hidden, weight, targets = inputs
    ours = fused_logprobs(hidden, weight, targets, k)
    errors = []
    for start in range(0, len(hidden), 2048):
        span = slice(start, start + 2048)
        expected = (hidden[span].float() @ weight.float().T).log_softmax(1)
        best, part = expected.topk(k).values, ours.rows(span)
        errors += [
            part.logprobs - expected.gather(1, targets[span, None])[:, 0],
            part.top_logprobs - best,
            expected.gather(1, part.top_ids) - best,
        ]
    assert (ours.top_ids.sort().values.diff() > 0).all()

    agree = partial(torch.testing.assert_close, atol=0.13, rtol=0)  # they round logits to bf16
    stock = sglang_path(inputs, k)()
    agree(stock.token_logprobs, ours.logprobs)
    if k:
        agree(torch.tensor(stock.top_logprobs_val[0], device="cuda"), ours.top_logprobs)
    logprobs, top = compiled(hidden, weight, targets, k)
    agree((logprobs[:, 0], top), (ours.logprobs, ours.top_logprobs))
    return torch.cat([error.flatten() for error in errors]).abs().max().item()


def scratch_mib(run: Callable[[], object]) -> float:
    """Peak memory that a call asks for, beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = run()
    stats = torch.cuda.memory_stats()
    del result
    return (stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]) / 2**20


def full_chunk(targets: Targets, width: int, vocab: int, skewed: bool, rounds: int) -> None:
    hidden, weight, _ = inputs = make_inputs(ROWS, width, vocab, skewed)
    for k, (time_limit, memory_limit) in LIMITS.items():
        name = f"{width} x {vocab}", "skewed" if skewed else "Gaussian", k
        ours, stock = partial(fused_logprobs, *inputs, k), sglang_path(inputs, k)
        error, scratch = largest_error(inputs, k), scratch_mib(ours)
        gc.freeze()  # as a server does, or SGLang's lists would pay for collecting the imports
        rivals = interleaved_ms({"stock": stock, "compiled": partial(compiled, *inputs, k)}, 2)
        variants: dict[str, Any] = {
            "floor": lambda: hidden @ weight.T,
            "ours": ours,
            "extras": partial(ours, **EXTRAS),
        }
        # A sample of about 0.1 s runs at the clock that the card's power limit lets it keep.
        ms = interleaved_ms(variants, rounds, calls=32 * 1024 // width)
        ratio, extras = ms["ours"] / ms["floor"], ms["extras"] / ms["ours"]
        row(
            *name, ms["floor"], ms["ours"], ratio, extras, rivals["stock"], rivals["compiled"],
            scratch, scratch_mib(stock), error,
        )  # fmt: skip
        targets.at_most(f"{name} time / matmul", ratio, time_limit)
        targets.at_most(f"{name} entropy and ranks", extras, 1.10)
        targets.at_most(f"{name} scratch MiB", scratch, memory_limit)
        targets.at_most(f"{name} error", error, 5e-4)


def ten_times(run: Callable[[], object]) -> None:
    for _ in range(10):
        run()


def other_row_counts(targets: Targets, width: int, vocab: int) -> None:
    hidden, weight, ids = make_inputs(10 * ROWS, width, vocab, skewed=False)
    for k in LIMITS:
        name = f"{width} x {vocab}", k
        few: list[float] = []
        for rows in 16, 256:
            inputs = hidden[:rows], weight, ids[:rows]
            variants: dict[str, Any] = {
                "ours": partial(fused_logprobs, *inputs, k),
                "stock": sglang_path(inputs, k),
            }
            ms = interleaved_ms(variants, rounds=41)
            few += ms["ours"], ms["stock"]
            targets.at_most(f"{name} time / SGLang, {rows} rows", ms["ours"] / ms["stock"], 1)

        once = partial(fused_logprobs, hidden[:ROWS], weight, ids[:ROWS], k)
        tenfold = partial(fused_logprobs, hidden, weight, ids, k)
        # Equally long samples, so that both meet the same power limit.
        ms = interleaved_ms({"once": partial(ten_times, once), "ten": tenfold}, 3)
        growth, extra = 10 * ms["ten"] / ms["once"], scratch_mib(tenfold) - scratch_mib(once)
        row(*name, *few, growth, extra)
        targets.at_most(f"{name} time at ten times the rows", growth, 11)
        targets.at_most(f"{name} added scratch at ten times the rows", extra, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    targets = Targets()
    header(
        "Head", "Input", "k", "Matmul, ms", "Ours, ms", "Ours / matmul", "With entropy and ranks",
        "SGLang, ms", "torch.compile, ms", "Our scratch, MiB", "SGLang's, MiB", "Error",
    )  # fmt: skip
    for width, vocab in HEADS:
        for skewed in False, True:
            full_chunk(targets, width, vocab, skewed, args.rounds)
    header(
        "Head", "k", "16 rows, ms", "SGLang", "256 rows, ms", "SGLang",
        "Time at 10x the rows", "Added scratch, MiB",
    )  # fmt: skip
    for width, vocab in HEADS:
        other_row_counts(targets, width, vocab)
    targets.finish()


if __name__ == "__main__":
    main()
