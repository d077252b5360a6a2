"""Block diffusion through the real Engine, beside stock SGLang's `LowConfidence`."""

import asyncio
import itertools
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import engines, models, results
from bench import remasking_probe as probe
from bench.engines import Worker, generate
from bench.paired import GPU, Times, in_turns
from sglang_ext.srt.layers.remasking import STRATEGIES

BLOCK = 4
# Stock's prefill graphs would only delay its start: a diffusion model's prompt is read in blocks.
OPTIONS: dict[str, Any] = {"max_running_requests": 128, "cuda_graph_backend_prefill": "disabled"}
OURS, THEIRS = {"dllm_algorithm": "Remasking"}, {"dllm_algorithm": "LowConfidence"}
SIDES: dict[str, dict[str, Any]] = {
    "ours": OURS,
    "stock": THEIRS,
    "stock, --no-dllm-fdfo": THEIRS | {"dllm_fdfo": False},
    "eager": OURS | {"cuda_graph_backend_decode": "disabled"},  # checked, and not timed
}
# Running ahead gains only with the prefix cache.
SIDES_OF_PARTS: dict[str, dict[str, Any]] = {"ours": {**OURS, "disable_radix_cache": False}}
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
        self, engine: Worker, work: Work, form: dict[str, Any], without: str = "", wording: int = 0
    ) -> None:
        self.engine, self.form, self.without = engine, form, without
        self.job = partial(decode, work=work, wording=wording, form=form)
        self.seen: dict[str, list[Any]] = defaultdict(list)
        self()

    def __call__(self) -> float:
        engine = self.engine
        if self.form is not STOCK:
            engine.ask(probe.switch, without=self.without)
        engine.ask(probe.passes)
        ms, found = engine.run(partial(self.job, seed=len(self.seen["traces"])), traces)
        used = engine.used | {"traces": found}
        for name, value in (used | engine.ask(probe.passes)).items():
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
    found: results.Results, case: results.Case, work: Work, named: dict[str, Worker], rounds: int
) -> None:
    variants = {name: Variant(each, work, STOCK) for name, each in named.items() if "stock" in name}
    if not work.spread:  # sharp attention makes a tie of nearly any rounding
        greedy = Variant(named["ours"], work, GREEDY)
        for name, variant in variants.items():
            found.check(f"{case}: tokens as {name}'s", agreement(greedy, variant, BLOCK), 0.75)
    ours = Variant(named["ours"], work, SAMPLED)
    variants = {"ours": ours} | variants
    times: Times = {"our passes": []} | in_turns(variants, rounds)
    times["our passes"] = ours.device_ms()
    shares = np.bincount(ours.steps(), minlength=BLOCK + 1)[1:] / len(ours.steps())
    each: dict[str, Any] = {
        key: {name: round(float(np.median(v.seen[key][1:])), 1) for name, v in variants.items()}
        for key in ("passes", "rows", "device")
    }
    each["gc"] = {key: np.round(ours.seen[key][1:], 1).tolist() for key in ours.seen if "gc" in key}
    found.add(case, times, **each, rows_per_needed=ours.waste(), steps=shares.round(3).tolist())
    if work.spread and GPU:
        found.check(f"{case}: the share of the rarest count of steps", shares.min(), 0.02)


def parts(
    found: results.Results, case: results.Case, work: Work, ours: Worker, rounds: int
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


def check_graphs(found: results.Results, ours: Worker, eager: Worker) -> None:
    ours.ask(probe.switch, without=None)
    for strategy in STRATEGIES:
        a, b = (each.result(partial(alone, strategy=strategy), traces) for each in (ours, eager))
        found.check(f"{strategy}: replies equal without graphs", a == b, 1)


def main() -> None:
    parser = results.parser(__doc__, rounds=6)
    engines.add_options(parser, shape="1.7B")
    parser.add_argument("--parts", action="store_true", help="time ours without each of its parts")
    args = parser.parse_args()
    found = results.Results("remasking_parts" if args.parts else "remasking", args.data)
    works = [Work(1), Work(64), Work(128), Work(96, True)] if GPU else [Work(2), Work(3, True)]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model = models.write_model(Path(folder), args.shape, architecture="SDARForCausalLM")
        stack.enter_context(found)
        sides = {}
        for name, own in (SIDES_OF_PARTS if args.parts else SIDES).items():
            options = OPTIONS | own | args.engine
            worker = Worker(engines.engine, model, "stock" in name, probe.install, **options)
            sides[name] = stack.enter_context(worker)
        for work in works:
            for engine in sides.values():
                engine.ask(probe.set_weights, spread=work.spread)
            case = {"shape": args.shape, "sglang": version("sglang")} | work._asdict()
            if args.parts:
                parts(found, case | {"cache": True}, work, sides["ours"], args.rounds)
            else:
                beside_stock(found, case, work, sides, args.rounds)
        if not args.parts:
            check_graphs(found, sides["ours"], sides["eager"])


if __name__ == "__main__":
    main()
