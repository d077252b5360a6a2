"""Block diffusion: the denoising step alone, then the real Engine beside `LowConfidence`."""

import argparse
from functools import partial
from typing import Any

import numpy as np
import remasking_step
from benchmark import GPU, Targets, header, row
from engines import Engine, Keep, add_options, generate, random_qwen3, take_turns

PROMPTS = np.random.default_rng(0).integers(remasking_step.MASK_ID, size=(64 if GPU else 4, 16))
NEW_TOKENS = 32 if GPU else 8
# Random weights are never this confident, so every form takes four steps for a block.
THRESHOLD = {"dynamic_threshold": 0.95}
FORMS: dict[str, dict[str, Any]] = {
    "LowConfidence": {"temperature": 0},
    "greedy": {"temperature": 0, "custom_params": THRESHOLD},
    "sampled, with a trace": {
        "temperature": 1,
        "top_p": 0.95,
        "custom_params": THRESHOLD | {"return_unmask_steps": True},
    },
}


def decode(engine: Any, form: str) -> list[dict[str, Any]]:
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True} | FORMS[form]
    traced = form == "sampled, with a trace"
    return generate(
        engine, input_ids=PROMPTS.tolist(), sampling_params=sampling, return_logprob=traced
    )


def tokens(engine: Any, form: str) -> Keep:
    """Tokens, and the last step of each request."""
    replies = decode(engine, form)
    last = [max(reply["meta_info"].get("first_unmask_steps", [0])) for reply in replies]
    return Keep((np.array([reply["output_ids"] for reply in replies]), last))


def measure(targets: Targets, stock: Engine, ours: Engine, rounds: int) -> None:
    engines = {form: stock if form == "LowConfidence" else ours for form in FORMS}
    (theirs, _), (greedy, _), (_, last) = (
        engine.run(partial(tokens, form=form))[1] for form, engine in engines.items()
    )
    # A near tie in bfloat16 may part two runs, so only their first blocks must mostly agree.
    targets.at_least(
        "greedy tokens equal to LowConfidence's", (greedy == theirs)[:, :4].mean(), 0.8
    )
    targets.at_least("steps per sampled token", np.mean(last) / NEW_TOKENS, 0.95)

    ms = take_turns({form: (e, partial(decode, form=form)) for form, e in engines.items()}, rounds)
    header("Form", "Tokens per second", "Share of LowConfidence", "In whole runs", "Target")
    for form, limit in zip(FORMS, (1, 1, 0.9), strict=True):
        floor, times = ms["LowConfidence"], ms[form]
        speed, share = theirs.size / times.undisturbed * 1e3, floor.over(times)
        row(form, speed, share, floor.spread_over(times), limit)
        targets.at_least(f"{form} / LowConfidence", share, limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    args, targets = parser.parse_args(), Targets()
    if GPU:
        remasking_step.measure(targets)
    options = {"max_total_tokens": 16000} | args.engine
    with (
        random_qwen3("SDARForCausalLM") as (model, _),
        Engine(model, stock=True, dllm_algorithm="LowConfidence", **options) as stock,
        Engine(model, stock=False, dllm_algorithm="Remasking", **options) as ours,
    ):
        measure(targets, stock, ours, args.rounds)
    targets.finish()


if __name__ == "__main__":
    main()
