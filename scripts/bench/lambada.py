"""LAMBADA accuracy with and without guidance, as in Sanchez et al. (arXiv 2306.17806)."""

import json
import math
import uuid
from functools import partial
from pathlib import Path
from typing import Any

from bench import engines, results
from bench.paired import in_turns, timed
from sglang_ext import score


def measure(url: str, path: Path, scale: float, count: int | None = None) -> dict[str, Any]:
    """Return how many last words are the greedy choice, and their perplexity."""
    lines = path.read_text(encoding="utf-8").splitlines()[:count]
    passages = [json.loads(line)["text"].rpartition(" ") for line in lines]
    items = [{"context": context, "continuation": f" {word}"} for context, _, word in passages]
    scores = score(url, items, guidance_scale=scale, cache_salt=uuid.uuid4().hex)
    loss = -sum(each.sum_logprob for each in scores) / len(scores)
    right = sum(each.is_greedy for each in scores)
    return {"right": right, "passages": len(scores), "perplexity": math.exp(loss)}


def main() -> None:
    engines.add_options(parser := results.parser(__doc__, rounds=6))
    parser.add_argument("path", type=Path, help="the path of lambada_test.jsonl")
    parser.add_argument("--model", default="openai-community/gpt2")
    args = parser.parse_args()
    found = results.Results("lambada", args.data)
    with engines.server(args.model, stock=False, **args.engine) as url:
        for scale in 1, 1.5:
            found.add({"scale": scale}, {}, **measure(url, args.path, scale))
        runs = {f"scale {x}": timed(partial(measure, url, args.path, x)) for x in (1, 1.5)}
        results.Results("lambada_time", args.data).add({}, in_turns(runs, args.rounds))


if __name__ == "__main__":
    main()
