"""64 requests with thinking budgets through the real Engine, beside SGLang's logit processor."""

import argparse
from functools import cache, partial
from typing import Any

import numpy as np
from benchmark import GPU, Targets, header, row
from engines import (
    Engine,
    Keep,
    add_decoding_option,
    add_options,
    compare_sampled,
    decoding_options,
    generate,
    random_qwen3,
    take_turns,
)
from stopwatch import Times

# Qwen3's markers, which SGLang's processor has built in.
START, END = 151667, 151668
NEW_TOKENS = 256 if GPU else 12
REQUESTS = 64
BUDGETS = np.linspace(0, NEW_TOKENS * 3 // 4, REQUESTS).astype(int)


@cache
def prompts(seed: int) -> list[list[int]]:
    drawn = np.random.default_rng(seed).integers(START, size=(REQUESTS, 63))
    return [[*ids, START] for ids in drawn.tolist()]


def decode(
    engine: Any, form: str | None, temperature: float = 0, seed: int = 0
) -> list[dict[str, Any]]:
    from sglang.srt.sampling.custom_logit_processor import Qwen3ThinkingBudgetLogitProcessor

    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": temperature, "ignore_eos": True}
    if form is None:
        return generate(engine, input_ids=prompts(seed), sampling_params=sampling)
    if form == "ours":
        markers = {"thinking_start": [START], "thinking_end": [END]}
        keys = [markers | {"thinking_token_budget": budget} for budget in BUDGETS.tolist()]
        fields = {}
    else:
        keys = [{"thinking_budget": budget} for budget in BUDGETS.tolist()]
        fields = {"custom_logit_processor": Qwen3ThinkingBudgetLogitProcessor.to_str()}
    each = [sampling | {"custom_params": custom} for custom in keys]
    return generate(engine, input_ids=prompts(seed), sampling_params=each, **fields)


def tokens(engine: Any, form: str | None, seed: int = 0) -> Keep:
    return Keep(np.array([reply["output_ids"] for reply in decode(engine, form, seed=seed)]))


def overshoot(outputs: np.ndarray) -> str:
    """By how many tokens the closes miss their budgets."""
    closed = (outputs == END).any(-1)
    late = ((outputs == END).argmax(-1) - BUDGETS)[closed]
    spread = f"{late.min()} to {late.max()}" if closed.any() else "no close"
    return spread + (
        f", and {np.sum(~closed)} never close" if 0 < closed.sum() < closed.size else ""
    )


def check(targets: Targets, mode: str, ours: Engine, seed: int) -> np.ndarray:
    """Our tokens for one set of prompts."""
    free, found = (ours.run(partial(tokens, form=form, seed=seed))[1] for form in (None, "ours"))
    # The model may close a block by itself, within the budget.
    due = np.minimum(BUDGETS, np.where((free == END).any(1), (free == END).argmax(1), NEW_TOKENS))
    exact = (found == END).any(1) & ((found == END).argmax(1) == due)
    targets.at_least(f"{mode}: closes at their exact position", exact.sum(), REQUESTS)
    targets.at_least(f"{mode}: thoughts equal to unbudgeted", agreement(found, free), 0.8)
    return found


def agreement(found: np.ndarray, other: np.ndarray) -> float:
    """A near tie in bfloat16 may part two runs, so only their starts must mostly agree."""
    thinking = np.arange(NEW_TOKENS) < np.minimum((found == END).argmax(1), 8)[:, None]
    return (found == other)[thinking].mean()


def measure(
    targets: Targets, mode: str, stock: Engine, ours: Engine, rounds: int, sets: int = 1
) -> None:
    found = [check(targets, mode, ours, seed) for seed in range(sets)]
    theirs = stock.run(partial(tokens, form="processor"))[1]
    targets.at_least(f"{mode}: thoughts equal to stock's", agreement(found[0], theirs), 0.8)

    def report(name: str, unbudgeted: Times, times: Times, late: str = "") -> None:
        speed = REQUESTS * NEW_TOKENS / times.undisturbed * 1e3
        row(mode, name, speed, unbudgeted.over(times), unbudgeted.spread_over(times), late)

    # One set of prompts is timed twice without budgets, to show the noise. Several show their own.
    forms = {"none": None, "ours": "ours"} | ({"again": None} if sets == 1 else {})
    jobs = {
        (name, seed): (ours, partial(decode, form=form, seed=seed))
        for seed in range(sets)
        for name, form in forms.items()
    }
    each = take_turns(jobs, rounds)
    ms = {name: Times.mean([each[name, seed] for seed in range(sets)]) for name in forms}
    report("ours", ms["none"], ms["ours"], overshoot(np.array(found)))
    targets.at_least(f"{mode}: budgeted / unbudgeted", ms["none"].over(ms["ours"]), 0.98)
    if sets == 1:
        report("none, again", ms["none"], ms["again"])
    for seed in range(sets) if sets > 1 else ():
        report(f"ours, on set {seed}", each["none", seed], each["ours", seed])

    plain, budgeted = partial(decode, form=None), partial(decode, form="ours")
    unbudgeted, sampled = compare_sampled(ours, plain, budgeted, rounds)
    if mode == "plain":
        report("ours, sampled", unbudgeted, sampled)
    else:
        row(mode, "ours, sampled", "", "", unbudgeted.spread_over(sampled), "")

    slow = {"none": plain, "processor": partial(decode, form="processor")}
    ms = take_turns({name: (stock, job) for name, job in slow.items()}, max(1, rounds // 7))
    report("processor", ms["none"], ms["processor"], overshoot(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    add_decoding_option(parser)
    parser.add_argument(
        "--prompt-sets", type=int, default=8,
        help="under speculation, where a close changes the text and with it the number of steps",
    )  # fmt: skip
    args, targets = parser.parse_args(), Targets()
    header("Decoding", "Budget", "Tokens per second", "Share", "In whole runs", "Overshoot")
    with random_qwen3() as (model, draft):
        for mode in args.decoding:
            options = {"max_total_tokens": 32000} | decoding_options(mode, draft) | args.engine
            with (
                Engine(model, stock=True, enable_custom_logit_processor=True, **options) as stock,
                Engine(model, stock=False, **options) as ours,
            ):
                sets = args.prompt_sets if mode == "speculative" else 1
                measure(targets, mode, stock, ours, args.rounds, sets)
    targets.finish()


if __name__ == "__main__":
    main()
