"""LAMBADA accuracy with and without guidance, as in Sanchez et al. (arXiv 2306.17806)."""

import argparse
import json
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from sglang_ext import score
from sglang_ext.cli.engine import started


def measure(target: Any, path: Path, count: int | None, scale: float) -> tuple[int, int, float]:
    """Passages whose last word is the greedy choice, all passages, and the word's perplexity."""
    lines = path.read_text(encoding="utf-8").splitlines()[:count]
    passages = [json.loads(line)["text"].rpartition(" ") for line in lines]
    items = [{"context": context, "continuation": f" {word}"} for context, _, word in passages]
    scores = score(target, items, guidance_scale=scale)
    loss = -sum(each.sum_logprob for each in scores) / len(scores)
    return sum(each.is_greedy for each in scores), len(scores), math.exp(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the path of lambada_test.jsonl")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--url", help="a running server to use instead")
    parser.add_argument("--passages", type=int, help="only the first ones")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 1.5])
    args = parser.parse_args()
    with nullcontext(args.url) if args.url else started(args.model) as target:
        found = [measure(target, args.path, args.passages, scale) for scale in args.scales]
    for scale, (right, count, perplexity) in zip(args.scales, found, strict=True):
        print(
            f"scale {scale:g}: {right} of {count}, {right / count:.1%}, perplexity {perplexity:.3f}"
        )


if __name__ == "__main__":
    main()
