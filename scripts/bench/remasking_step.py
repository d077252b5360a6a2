"""The denoising step alone on a GPU, beside one read of the logits. A plain loop checks it."""

import argparse
import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bench import results
from bench.paired import DEVICE, in_turns, ratio, timed
from sglang_ext.srt.layers.remasking import STRATEGIES, Settings, Unmasker

REQUESTS, BLOCK, VOCAB, MASK_ID = 128, 4, 151936, 151669
# A batch's (top_k, top_p) pairs, and the most reads of the logits that its step may cost.
MIXES: dict[str, tuple[list[tuple[int, float]], int]] = {
    "greedy": ([(1, 1.0)], 3),
    "mixed, no top-p": ([(1, 1.0), (0, 1.0), (20, 1.0), (50, 1.0), (1000, 1.0)], 3),
    "mixed, with top-p": ([(1, 1.0), (0, 1.0), (50, 0.9), (0, 0.95), (0, 0.8)], 6),
    "top-p alone": ([(0, 0.95), (0, 0.9), (0, 0.5)], 6),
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


def filtered(scaled: Tensor, request: Settings) -> Tensor:
    """The probabilities under which a request's confidence and entropy are taken."""
    if request.top_k > 1:
        scaled = scaled.masked_fill(scaled < scaled.topk(request.top_k).values[:, -1:], -math.inf)
    probs = scaled.softmax(1)
    if request.top_p < 1:
        best = probs.sort(descending=True).values
        last = (best.cumsum(1)[:, :-1] < request.top_p).sum(1, keepdim=True)
        probs = probs * (probs >= best.gather(1, last))
        probs /= probs.sum(1, keepdim=True)
    return probs


def first_picks(probs: Tensor, drawn: Tensor, request: Settings) -> Tensor:
    """The positions that step 0 fixes, in a block that is all masks."""
    quota, places = -(-BLOCK // request.steps), torch.arange(BLOCK, device=DEVICE)
    if request.steps == 1 or request.strategy == "sequential":
        return places[:quota]
    if request.strategy == "entropy_bounded":
        entropy, order = torch.special.entr(probs).sum(1).sort(stable=True)
        return order[: max(1, int((entropy.cumsum(0) < request.eb_threshold).sum()))]
    confidence, order = probs[places, drawn].sort(descending=True, stable=True)
    if request.strategy == "low_confidence_dynamic":
        quota = max(quota, int((confidence > request.dynamic_threshold).sum()))
    return order[:quota]


def loop(
    logits: Tensor, requests: Sequence[Settings], given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The tokens fixed, or -1, and their logprobs, one request at a time.

    `given` [B, L] stands in for the random draws, except where the filters exclude it.
    """
    tokens = torch.full((len(requests), BLOCK), -1, device=DEVICE)
    logprobs = torch.zeros(len(requests), BLOCK, device=DEVICE)
    for index, (block, request) in enumerate(zip(logits.split(BLOCK), requests, strict=True)):
        scaled = block / (1 if request.top_k == 1 else request.temperature)
        scaled[:, MASK_ID] = -math.inf
        probs = filtered(scaled, request)
        drawn = scaled.argmax(1) if request.top_k == 1 else probs.multinomial(1)[:, 0]
        if given is not None and request.top_k != 1:
            drawn = given[index].where(probs.gather(1, given[index, :, None])[:, 0] > 0, drawn)
        fixed = first_picks(probs, drawn, request)
        tokens[index, fixed] = drawn[fixed]
        logprobs[index, fixed] = scaled.log_softmax(1)[fixed, drawn[fixed]]
    return tokens, logprobs


def compare(found: results.Results, kind: str, logits: Tensor, mix: str, rounds: int) -> None:
    filters, limit = MIXES[mix]
    requests = make_requests(filters)
    tokens = torch.full((REQUESTS, BLOCK), MASK_ID, device=DEVICE)
    positions = torch.arange(BLOCK, device=DEVICE).repeat(REQUESTS, 1)
    inputs = tokens == MASK_ID, torch.zeros(REQUESTS, dtype=torch.int64, device=DEVICE), positions
    build = partial(Unmasker, requests, MASK_ID, DEVICE)
    ours = partial(build(), logits, tokens, *inputs)

    records = ours()
    expected, logprobs = loop(logits, requests, build().draw(logits, *inputs)[..., 0].long())
    close = (records[..., 1].view(torch.float32) - logprobs).abs() < 1e-4
    agreed = int(((records[..., 0] == expected) & (close | (expected < 0))).all(1).sum())

    read = timed(partial(logits.amax, 1), calls=50)
    times = in_turns({"one read": read, "again": read, "ours": timed(ours, calls=50)}, rounds)
    found.add({"logits": kind, "filters": mix}, times)
    # Confidences that differ in their last bit may change places, so one request may differ.
    found.at_least(f"{kind}, {mix}: requests that agree", agreed, REQUESTS - 1)
    found.at_most(f"{kind}, {mix}: ours / one read", ratio(times, "ours", "one read"), limit)


def main() -> None:
    """Time the first step of a block, where every position is masked."""
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=8)
    args = parser.parse_args()
    found = results.Results("remasking_step", args.data)
    torch.manual_seed(0)
    for kind in "peaked", "flat":
        logits = make_logits(kind == "peaked")
        for mix in MIXES:
            compare(found, kind, logits, mix, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
