"""The denoising step alone on a GPU, beside one read of the logits, its twin and FlashInfer."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bench import results
from bench.paired import DEVICE, in_turns, timed
from sglang_ext.srt.layers.remasking import STRATEGIES, Settings, Unmasker, reference
from sglang_ext.srt.layers.remasking.settings import upload

REQUESTS, BLOCK, VOCAB, MASK_ID = 128, 4, 151936, 151669
# The (top_k, top_p) pairs of a batch.
MIXES = {
    "greedy": [(1, 1.0)],
    "mixed, no top-p": [(1, 1.0), (0, 1.0), (20, 1.0), (50, 1.0), (1000, 1.0)],
    "mixed, with top-p": [(1, 1.0), (0, 1.0), (50, 0.9), (0, 0.95), (0, 0.8)],
    "top-p alone": [(0, 0.95), (0, 0.9), (0, 0.5)],
}


def make_logits(peaked: bool) -> Tensor:
    """Float32 holding bf16 values, as SGLang hands them over.

    Flat rows are Gaussian, like those of random weights. Peaked rows follow Zipf's law, each with
    its own exponent.
    """
    noise = torch.randn(REQUESTS * BLOCK, VOCAB, device=DEVICE)
    if peaked:
        exponents = 1.2 + 3 * torch.rand(len(noise), 1, device=DEVICE)
        noise = 20 - exponents * (noise.argsort(1) + 1).log()
    return noise.bfloat16().float()


def make_requests(filters: Sequence[tuple[int, float]]) -> list[Settings]:
    choices = STRATEGIES, (4, 2, 3, 4, 4, 2, 1), (0.7, 1.0, 1.2, 1.0, 0.6, 1.0), filters
    return [
        Settings(strategy, steps, 0.9, 0.35, temperature, top_k, top_p, seed)
        for seed, strategy, steps, temperature, (top_k, top_p) in zip(
            range(REQUESTS), *map(itertools.cycle, choices), strict=False
        )
    ]


def flashinfer(logits: Tensor, requests: list[Settings]) -> Callable[[], object]:
    """A draw and its unfiltered probability. It gives no entropy, and picks no positions."""
    from flashinfer import sampling

    def per_row(values: list[float]) -> Tensor:
        return torch.tensor(values, device=DEVICE).repeat_interleave(BLOCK)

    heats = per_row([each.temperature for each in requests])
    top_k = per_row([each.top_k or VOCAB for each in requests]).int()
    top_p = per_row([each.top_p for each in requests])

    def draw() -> Tensor:
        probs = sampling.softmax(logits, heats)
        drawn = sampling.top_k_top_p_sampling_from_probs(
            probs, top_k, top_p, filter_apply_order="joint"
        )
        return probs.gather(1, drawn.long()[:, None])

    def greedy() -> object:
        return sampling.softmax(logits).max(1)

    return greedy if all(each.top_k == 1 for each in requests) else draw


def compare(found: results.Results, kind: str, logits: Tensor, mix: str, rounds: int) -> None:
    requests = make_requests(MIXES[mix])
    table, tokens = upload(requests, logits.device), torch.full((REQUESTS, BLOCK), MASK_ID).cuda()
    positions = torch.arange(BLOCK, device=DEVICE).repeat(REQUESTS, 1)
    masked, steps = tokens == MASK_ID, torch.zeros(REQUESTS, dtype=torch.int64, device=DEVICE)
    ours = partial(Unmasker(table, MASK_ID), logits, tokens, masked, steps, positions)

    def twin() -> Tensor:
        draws = reference.draw(logits, masked, steps, positions, table, MASK_ID)
        return reference.fix(draws, tokens, masked, steps, table)

    records, expected = ours(), twin()
    gaps = records[..., 1].view(torch.float32) - expected[..., 1].view(torch.float32)
    agreed = int(((records[..., 0] == expected[..., 0]) & (gaps.abs() < 1e-4)).all(1).sum())

    runs = {
        "one read": timed(partial(logits.amax, 1), calls=50),
        "ours": timed(ours, calls=50),
        "FlashInfer": timed(flashinfer(logits, requests), calls=10),
        "PyTorch twin": timed(twin, calls=2),
    }
    found.add({"logits": kind, "filters": mix}, in_turns(runs, rounds))
    # Values that differ in their last bit may change places, so a few requests may differ.
    found.check(f"{kind}, {mix}: requests that agree", agreed, REQUESTS - 3)


def main() -> None:
    """Time the first step of a block, where every position is masked."""
    args = results.parser(__doc__, rounds=8).parse_args()
    torch.manual_seed(0)
    with results.Results("remasking_step", args.data) as found:
        for kind in "peaked", "flat":
            logits = make_logits(kind == "peaked")
            for mix in MIXES:
                compare(found, kind, logits, mix, args.rounds)


if __name__ == "__main__":
    main()
