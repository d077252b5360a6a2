"""32 guided requests through the real Engine, beside 64 plain ones, stock and transformers."""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from benchmark import DEVICE, GPU, Targets, header, row
from engines import (
    VOCAB,
    Engine,
    Keep,
    add_options,
    generate,
    random_qwen3,
    take_turns,
)

from sglang_ext import score

SEQUENCES = np.random.default_rng(0).integers(VOCAB, size=(64, 64)).tolist()
PROMPTS, NEGATIVES = SEQUENCES[:32], SEQUENCES[32:]
SCALE, NEW_TOKENS = 1.5, 256 if GPU else 8
# bfloat16 logits of up to 16 lie 1/16 apart. Guidance doubles that error, in both tokens.
TOLERANCE = 0.3 if GPU else 1e-3


def decode(engine: Any, guided: bool) -> list[dict[str, Any]]:
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    if not guided:
        return generate(engine, input_ids=SEQUENCES, sampling_params=sampling)
    keys = [{"guidance_scale": SCALE, "negative_prompt_ids": ids} for ids in NEGATIVES]
    each = [sampling | {"custom_params": custom} for custom in keys]
    return generate(engine, input_ids=PROMPTS, sampling_params=each)


def tokens(engine: Any, guided: bool) -> Keep:
    return Keep(np.array([reply["output_ids"] for reply in decode(engine, guided)]))


def shortfall(engine: Any, outputs: np.ndarray) -> Keep:
    """How far the worst of the tokens lies below the best one, under guided rescoring."""
    items = [
        {"context": prompt, "negative_context": negative, "continuation": output}
        for prompt, negative, output in zip(PROMPTS, NEGATIVES, outputs, strict=False)
    ]
    scores = score(engine, items, guidance_scale=SCALE, top_k=1)
    gaps = [each.top_logprobs - each.logprobs[:, None] for each in scores]
    return Keep(float(np.max(gaps)))


def in_transformers(folder: str, new: int) -> tuple[float, np.ndarray]:
    """Steps per second, and the tokens."""
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if GPU else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    prompts, negatives = (torch.tensor(ids, device=DEVICE) for ids in (PROMPTS, NEGATIVES))
    for count in 2, new:  # the first warms up
        start = time.perf_counter()
        output = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, do_sample=False,
            guidance_scale=SCALE, negative_prompt_ids=negatives, eos_token_id=-1, pad_token_id=0,
        ).cpu()  # fmt: skip
    return new / (time.perf_counter() - start), output[:, -new:].numpy()


def measure(targets: Targets, model: str, stock: Engine, ours: Engine, rounds: int) -> None:
    plain = [engine.run(partial(tokens, guided=False))[1] for engine in (stock, ours)]
    guided = ours.run(partial(tokens, guided=True))[1]
    pace, theirs = in_transformers(model, min(NEW_TOKENS, 24))
    # A near tie in bfloat16 may part two runs, so only their starts must mostly agree.
    targets.at_least("plain tokens equal to stock's", (plain[0] == plain[1])[:, :8].mean(), 0.8)
    targets.at_least(
        "guided tokens equal to transformers'", (guided[:, :8] == theirs[:, :8]).mean(), 0.6
    )
    gap, unguided_gap = (ours.run(partial(shortfall, outputs=ids))[1] for ids in (guided, plain[1]))
    print(f"\nUnder guided rescoring, a guided token lies at most {gap:.3g} below the best one,")
    print(f"and an unguided token up to {unguided_gap:.3g}.")
    targets.at_most("a guided token's shortfall", gap, TOLERANCE)
    targets.at_least("an unguided token's shortfall", unguided_gap, TOLERANCE)

    variants = {
        "64 plain, stock": (stock, partial(decode, guided=False)),
        "64 plain": (ours, partial(decode, guided=False)),
        "32 guided": (ours, partial(decode, guided=True)),
    }
    ms = take_turns(variants, rounds)
    header("Requests", "Steps per second", "Share", "In whole runs", "Of", "Target")
    row("64 plain, stock", NEW_TOKENS / ms["64 plain, stock"].undisturbed * 1e3, "", "", "", "")
    for name, floor, limit in (
        ("64 plain", "64 plain, stock", 0.98),
        ("32 guided", "64 plain", 0.95),
    ):
        speed, share = NEW_TOKENS / ms[name].undisturbed * 1e3, ms[floor].over(ms[name])
        row(name, speed, share, ms[floor].spread_over(ms[name]), floor, limit)
        targets.at_least(f"{name} / {floor}", share, limit)
    row("32 guided, transformers", pace, "", "", "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    args, targets = parser.parse_args(), Targets()
    options = {"max_total_tokens": 32000} | args.engine
    with (
        random_qwen3() as (model, _),
        Engine(model, stock=True, **options) as stock,
        Engine(model, stock=False, **options) as ours,
    ):
        measure(targets, model, stock, ours, args.rounds)
    targets.finish()


if __name__ == "__main__":
    main()
