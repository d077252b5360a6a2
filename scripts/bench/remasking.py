"""Block diffusion through the real Engine, beside stock SGLang's `LowConfidence`."""

import argparse
import asyncio
import itertools
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import engines, models, results
from bench import remasking_probe as probe
from bench.engines import Engine, generate
from bench.paired import GPU, Times, in_turns, ratio
from sglang_ext.srt.layers.remasking import STRATEGIES

BLOCK, LIMIT = 4, 1.35
# Stock's prefill graphs would only delay its start: a diffusion model's prompt is read in blocks.
OPTIONS: dict[str, Any] = {"max_running_requests": 128, "cuda_graph_backend_prefill": "disabled"}
KEYS = {"dynamic_threshold": 0.95, "return_unmask_steps": True}  # the threshold is stock's
STOCK: dict[str, Any] = {"temperature": 0}
GREEDY = {"temperature": 0, "custom_params": KEYS}
SAMPLED = {"temperature": 1, "top_p": 0.95, "custom_params": KEYS}
PARTS = "the draw kernel", "the fix kernel", "the progress kernels", "spare rows", "running ahead"
Replies = list[dict[str, Any]]


class Work(NamedTuple):
    requests: int
    spread: bool = False  # confidences, lengths and arrivals

    def draw(self, seed: int, wording: int) -> tuple[list[list[int]], list[int], list[float]]:
        """Prompts, their new tokens, and when they arrive. `wording` changes only the tokens."""
        random, count, scale = np.random.default_rng([seed, *self]), self.requests, 8 if GPU else 1
        lengths, new = np.full(count, 16), np.full(count, 8 * scale)
        if self.spread:
            lengths, new = (random.integers(least, 16 * scale + 1, count) for least in (8, 16))
        drawn = (random.integers(models.THINK, size=length) for length in lengths)
        prompts = [((tokens + wording) % models.THINK).tolist() for tokens in drawn]
        return prompts, new.tolist(), random.exponential(0.005, count).cumsum().tolist()


def decode(engine: Any, work: Work, seed: int, wording: int, form: dict[str, Any]) -> Replies:
    prompts, new, arrivals = work.draw(seed, wording)
    params = [form | {"max_new_tokens": count, "ignore_eos": True} for count in new]
    logprobs = form["temperature"] > 0
    if not work.spread:
        return generate(engine, input_ids=prompts, sampling_params=params, return_logprob=logprobs)

    async def arrive(prompt: list[int], sampling: dict[str, Any], at: float) -> dict[str, Any]:
        await asyncio.sleep(at)
        return await engine.async_generate(
            input_ids=prompt, sampling_params=sampling, return_logprob=logprobs
        )

    async def all_arrive() -> Replies:
        return await asyncio.gather(*map(arrive, prompts, params, arrivals))

    return engine.loop.run_until_complete(all_arrive())


def traces(replies: Replies) -> list[tuple[int, list[int], list[int]]]:
    infos = (reply["meta_info"] for reply in replies)
    return [
        (info["prompt_tokens"], reply["output_ids"], info.get("first_unmask_steps", []))
        for reply, info in zip(replies, infos, strict=True)
    ]


class Variant:
    """A way to do some work. Its first run warms it up. Its n-th run has any other's prompts.

    Those timed on one engine differ in `wording`, so that none finds another's prompts cached.
    """

    def __init__(
        self, engine: Engine, work: Work, form: dict[str, Any], without: str = "", wording: int = 0
    ) -> None:
        self.engine, self.form, self.without = engine, form, without
        self.job = partial(decode, work=work, wording=wording, form=form)
        self.seen: dict[str, list[Any]] = defaultdict(list)
        self()

    def __call__(self) -> float:
        engine = self.engine
        if self.form is not STOCK:
            engine.result(partial(probe.call, method="switch", without=self.without), bool)
        engine.result(probe.passes, dict)
        ms, found = engine.run(partial(self.job, seed=len(self.seen["traces"])), traces)
        for name, value in (engine.result(probe.passes, dict) | {"traces": found}).items():
            self.seen[name].append(value)
        return ms

    def device_ms(self) -> list[float]:
        """The time of each round's passes."""
        return [round(ms, 3) for ms in self.seen["device"][1:]]

    def steps(self) -> list[int]:
        """Those of each block that lies whole within an output."""
        return [
            len(set(steps[first : first + BLOCK]))
            for prompt, _, steps in itertools.chain(*self.seen["traces"][1:])
            for first in range(-prompt % BLOCK, len(steps) - BLOCK + 1, BLOCK)
        ]

    def waste(self) -> float:
        """Rows computed per row needed: one for each step, and for each block but the last."""
        needed = sum(
            max(steps) + (prompt + len(tokens) - 1) // BLOCK
            for prompt, tokens, steps in itertools.chain(*self.seen["traces"][1:])
        )
        return round(sum(self.seen["rows"][1:]) / needed, 3)


def agreement(one: Variant, other: Variant, tokens: int) -> float:
    """Of the first `tokens` of each reply. A near tie in bfloat16 may part two runs for good."""
    pairs = zip(*(itertools.chain(*each.seen["traces"]) for each in (one, other)), strict=False)
    return float(np.mean([np.equal(a[1][:tokens], b[1][:tokens]) for a, b in pairs]))


def beside_stock(
    found: results.Results, case: results.Case, work: Work, named: dict[str, Engine], rounds: int
) -> None:
    variants = {name: Variant(each, work, STOCK) for name, each in named.items() if name != "ours"}
    if not work.spread:  # sharp attention makes a tie of nearly any rounding
        greedy = Variant(named["ours"], work, GREEDY)
        for name, variant in variants.items():
            found.at_least(f"{case}: tokens as {name}'s", agreement(greedy, variant, BLOCK), 0.75)
    ours = Variant(named["ours"], work, SAMPLED)
    variants = {"ours": ours} | variants
    times: Times = {"our passes": []} | in_turns(variants, rounds)
    times["our passes"] = ours.device_ms()
    shares = np.bincount(ours.steps(), minlength=BLOCK + 1)[1:] / len(ours.steps())
    each = {
        key: {name: round(float(np.median(v.seen[key][1:])), 1) for name, v in variants.items()}
        for key in ("passes", "rows", "device")
    }
    found.add(case, times, **each, rows_per_needed=ours.waste(), steps=shares.round(3).tolist())
    found.at_most(f"{case}: wall over device time", ratio(times, "ours", "our passes"), LIMIT)
    if work.spread and GPU:
        found.at_least(f"{case}: the share of the rarest count of steps", shares.min(), 0.02)


def parts(
    found: results.Results, case: results.Case, work: Work, ours: Engine, rounds: int
) -> None:
    """What each kernel and each part of the loop is worth."""
    variants = {
        f"without {part}" if part else "ours": Variant(ours, work, SAMPLED, part, wording)
        for wording, part in enumerate(("", *PARTS), 1)
    }
    alike = agreement(Variant(ours, work, GREEDY), Variant(ours, work, GREEDY, "spare rows"), 16)
    times = in_turns(variants, rounds)
    device = {name: variant.device_ms() for name, variant in variants.items()}
    found.add(case, times, same_tokens=alike, device=device)


def alone(engine: Any, strategy: str) -> Replies:
    """One request at a time, whose passes have as many rows with graphs as without."""
    keys = KEYS | {"remasking_strategy": strategy}
    form = GREEDY | {"custom_params": keys, "max_new_tokens": 16, "ignore_eos": True}
    prompts = np.random.default_rng(0).integers(models.THINK, size=(2, 3 * BLOCK + 1)).tolist()
    return [engine.generate(input_ids=prompt, sampling_params=form) for prompt in prompts]


def check_graphs(found: results.Results, ours: Engine, eager: Engine) -> None:
    ours.result(partial(probe.call, method="switch", without=None), bool)
    for strategy in STRATEGIES:
        a, b = (each.result(partial(alone, strategy=strategy), traces) for each in (ours, eager))
        print(f"{strategy}: tokens and steps {'equal' if a == b else 'differ'} without graphs")
        found.at_least(f"{strategy}: replies equal without graphs", a == b, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=6)
    engines.add_options(parser, shape="1.7B")
    parser.add_argument("--no-stock", action="store_true", help="start only our engines")
    args = parser.parse_args()
    found, worth = (results.Results(name, args.data) for name in ("remasking", "remasking_parts"))
    sides: dict[str, dict[str, Any]] = {"ours": {"dllm_algorithm": "Remasking"}}
    if not args.no_stock:
        sides["stock"] = {"dllm_algorithm": "LowConfidence"}
        sides["stock, --no-dllm-fdfo"] = sides["stock"] | {"dllm_fdfo": False}
    works = [Work(1), Work(64), Work(128), Work(96, True)] if GPU else [Work(2), Work(3, True)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = models.write_model(Path(folder), args.shape, architecture="SDARForCausalLM")

        def start(side: str, **more: Any) -> Engine:
            options = OPTIONS | sides[side] | more | args.engine
            return stack.enter_context(Engine(model, side != "ours", probe.install, **options))

        named = {
            cache: {side: start(side, disable_radix_cache=not cache) for side in sides}
            for cache in (False, True)
        }
        ours, eager = named[False]["ours"], start("ours", cuda_graph_backend_decode="disabled")
        everyone = [eager, *named[False].values(), *named[True].values()]
        for work in works:
            for engine in everyone:
                engine.result(partial(probe.call, method="weights", spread=work.spread), bool)
            case = {"shape": args.shape, "sglang": ours.release()} | work._asdict()
            for cache, each in named.items():
                beside_stock(found, case | {"cache": cache}, work, each, args.rounds)
            parts(worth, case | {"cache": True}, work, named[True]["ours"], args.rounds)
        check_graphs(found, ours, eager)
    found.finish()


if __name__ == "__main__":
    main()
