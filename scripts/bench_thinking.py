"""64 requests with thinking budgets through the real Engine, beside SGLang's logit processor."""

import argparse
from functools import partial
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
PROMPTS = [
    [*ids, START] for ids in np.random.default_rng(0).integers(START, size=(64, 63)).tolist()
]
BUDGETS = np.linspace(0, NEW_TOKENS * 3 // 4, len(PROMPTS)).astype(int)


def decode(engine: Any, form: str | None, temperature: float = 0) -> list[dict[str, Any]]:
    from sglang.srt.sampling.custom_logit_processor import Qwen3ThinkingBudgetLogitProcessor

    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": temperature, "ignore_eos": True}
    if form is None:
        return generate(engine, input_ids=PROMPTS, sampling_params=sampling)
    if form == "ours":
        markers = {"thinking_start": [START], "thinking_end": [END]}
        keys = [markers | {"thinking_token_budget": budget} for budget in BUDGETS.tolist()]
        fields = {}
    else:
        keys = [{"thinking_budget": budget} for budget in BUDGETS.tolist()]
        fields = {"custom_logit_processor": Qwen3ThinkingBudgetLogitProcessor.to_str()}
    each = [sampling | {"custom_params": custom} for custom in keys]
    return generate(engine, input_ids=PROMPTS, sampling_params=each, **fields)


def tokens(engine: Any, form: str | None) -> Keep:
    return Keep(np.array([reply["output_ids"] for reply in decode(engine, form)]))


def overshoot(outputs: np.ndarray) -> str:
    """By how many tokens the closes miss their budgets."""
    closed = (outputs == END).any(1)
    late = ((outputs == END).argmax(1) - BUDGETS)[closed]
    spread = f"{late.min()} to {late.max()}" if closed.any() else "no close"
    return spread + (
        f", and {np.sum(~closed)} never close" if 0 < closed.sum() < len(closed) else ""
    )


def measure(targets: Targets, mode: str, stock: Engine, ours: Engine, rounds: int) -> None:
    free, found = (ours.run(partial(tokens, form=form))[1] for form in (None, "ours"))
    theirs = stock.run(partial(tokens, form="processor"))[1]
    # The model may close a block by itself, within the budget.
    due = np.minimum(BUDGETS, np.where((free == END).any(1), (free == END).argmax(1), NEW_TOKENS))
    exact = (found == END).any(1) & ((found == END).argmax(1) == due)
    targets.at_least(f"{mode}: closes at their exact position", exact.sum(), len(PROMPTS))
    # A near tie in bfloat16 may part two runs, so only their starts must mostly agree.
    thinking = np.arange(NEW_TOKENS) < np.minimum(due, 8)[:, None]
    for name, other in ("unbudgeted", free), ("stock's", theirs):
        targets.at_least(
            f"{mode}: thoughts equal to {name}", (found == other)[thinking].mean(), 0.8
        )

    def report(name: str, unbudgeted: Times, times: Times, late: str = "") -> None:
        speed = found.size / times.undisturbed * 1e3
        row(mode, name, speed, unbudgeted.over(times), unbudgeted.spread_over(times), late)

    plain, budgeted = partial(decode, form=None), partial(decode, form="ours")
    jobs = {"none": plain, "ours": budgeted, "again": plain}
    ms = take_turns({name: (ours, job) for name, job in jobs.items()}, rounds)
    report("ours", ms["none"], ms["ours"], overshoot(found))
    report("none, again", ms["none"], ms["again"])  # its share shows the noise
    targets.at_least(f"{mode}: budgeted / unbudgeted", ms["none"].over(ms["ours"]), 0.98)
    if mode == "plain":
        report("ours, sampled", *compare_sampled(ours, plain, budgeted, rounds))

    jobs = {"none": plain, "processor": partial(decode, form="processor")}
    ms = take_turns({name: (stock, job) for name, job in jobs.items()}, max(1, rounds // 7))
    report("processor", ms["none"], ms["processor"], overshoot(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    add_decoding_option(parser)
    args, targets = parser.parse_args(), Targets()
    header("Decoding", "Budget", "Tokens per second", "Share", "In whole runs", "Overshoot")
    with random_qwen3() as (model, draft):
        for mode in args.decoding:
            options = {"max_total_tokens": 32000} | decoding_options(mode, draft) | args.engine
            with (
                Engine(model, stock=True, enable_custom_logit_processor=True, **options) as stock,
                Engine(model, stock=False, **options) as ours,
            ):
                measure(targets, mode, stock, ours, args.rounds)
    targets.finish()


if __name__ == "__main__":
    main()
