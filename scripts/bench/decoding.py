"""Decoding through the real Engine: what logprobs, budgets and guidance add, ours and stock's."""

import tempfile
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import engines, models, results
from bench.engines import Worker, generate
from bench.models import END_THINK, THINK
from bench.paired import GPU, Usage, in_turns
from sglang_ext import score

PROMPT_TOKENS, NEW_TOKENS = 16, 64 if GPU else 8
TOP_K, SCALE = 20, 1.5
SCALES = 1, SCALE, 3
# bfloat16 logits of up to 16 lie 1/16 apart. Guidance doubles that error, in both tokens.
TOLERANCE = 0.3 if GPU else 1e-3
OPTIONS: dict[str, Any] = {"reasoning_parser": "qwen3", "enable_custom_logit_processor": True}
# This puts a grammar on every request, so it gets an Engine of its own.
STRICT = {"enable_strict_thinking": True}
FORMS = {
    "ours": ["plain", "logprobs", "budget", "guided"],
    "stock": ["plain", "flat logprobs", "processor budget"],
    "strict": ["strict budget"],
}


class Load(NamedTuple):
    requests: int
    temperature: float

    @property
    def prompts(self) -> list[list[int]]:
        drawn = np.random.default_rng(0).integers(150000, size=(self.requests, PROMPT_TOKENS - 1))
        return [[*ids, THINK] for ids in drawn.tolist()]

    @property
    def budget(self) -> int:
        """One for all, since `max_thinking_tokens` holds for a whole call."""
        return NEW_TOKENS * 3 // 4


def speculation(draft: str) -> dict[str, Any]:
    """Engine options for a chain of three drafts."""
    return {
        "speculative_algorithm": "STANDALONE", "speculative_draft_model_path": draft,
        "speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4,
        "max_running_requests": 64,
    }  # fmt: skip


def decode(
    engine: Any, form: str, load: Load, prompts: list[list[int]], scale: float = SCALE
) -> list[dict[str, Any]]:
    from sglang.srt.sampling.custom_logit_processor import Qwen3ThinkingBudgetLogitProcessor

    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": load.temperature, "ignore_eos": True}
    if form == "guided":  # half as many requests, and so as many sequences
        half = len(prompts) // 2
        keys = [
            {"guidance_scale": scale, "negative_prompt_ids": ids[::-1]} for ids in prompts[half:]
        ]
        each = [sampling | {"custom_params": custom} for custom in keys]
        return generate(engine, input_ids=prompts[:half], sampling_params=each)
    top = {"return_logprob": True, "top_logprobs_num": TOP_K}
    flat = {"return_flat_raw_output_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}
    forms: dict[str, tuple[Any, dict[str, Any]]] = {
        "plain": (None, {}),
        "logprobs": ({"logprob_arrays": True}, top),
        "flat logprobs": (None, top | flat),
        "budget": ({"thinking_token_budget": load.budget}, {}),
        "strict budget": (None, {"max_thinking_tokens": load.budget, "require_reasoning": True}),
        "processor budget": (
            {"thinking_budget": load.budget},
            {"custom_logit_processor": Qwen3ThinkingBudgetLogitProcessor.to_str()},
        ),
    }
    custom, fields = forms[form]
    sampling["custom_params"] = custom
    return generate(engine, input_ids=prompts, sampling_params=sampling, **fields)


class Outputs(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray  # empty unless they were asked for
    tokens_per_step: float

    @classmethod
    def of(cls, replies: list[dict[str, Any]]) -> "Outputs":
        metas = [reply["meta_info"] for reply in replies]
        logprobs = [
            meta["logprob_arrays"]["output"]["logprobs"]
            if "logprob_arrays" in meta
            else [entry[0] for entry in meta.get("output_token_logprobs", ())]
            for meta in metas
        ]
        pace = float(np.mean([meta.get("spec_accept_length", 1) for meta in metas]))
        return cls(np.array([reply["output_ids"] for reply in replies]), np.array(logprobs), pace)


def _own_and_best(scores: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([s.logprobs for s in scores]), np.array([s.top_logprobs[:, 0] for s in scores])


def rescored(ours: Worker, load: Load, outputs: Outputs, **options: Any) -> tuple[np.ndarray, ...]:
    """Return our scores of the first replies' tokens, and of the best ones in their places."""
    prompts = load.prompts
    streams = zip(prompts, prompts[load.requests // 2 :][:8], outputs.tokens, strict=False)
    items = [{"context": p, "negative_context": n[::-1], "continuation": t} for p, n, t in streams]
    return ours.result(partial(score, items=items, top_k=1, **options), _own_and_best)


def check(found: results.Results, ours: Worker, load: Load, outputs: dict[str, Outputs]) -> None:
    """Each form's first replies against our scoring of their tokens, and our budget's closes."""
    for name in {"ours, logprobs", "stock, flat logprobs"} & outputs.keys():
        own, _ = rescored(ours, load, outputs[name], temperature=load.temperature or 1)
        error = np.abs(outputs[name].logprobs[: len(own)] - own).max()
        found.check(f"{name}: error against rescoring", error, most=TOLERANCE)
    if "ours, guided" in outputs and not load.temperature:
        own, best = rescored(ours, load, outputs["ours, guided"], guidance_scale=SCALE)
        found.check("a guided token's shortfall", (best - own).max(), -TOLERANCE, TOLERANCE)
        own, best = rescored(ours, load, outputs["ours, plain"], guidance_scale=SCALE)
        found.check("an unguided token's shortfall", (best - own).max(), TOLERANCE)
    # The model may end a block by itself, or with a tool call.
    tokens = outputs["ours, budget"].tokens
    still_open = ~np.isin(tokens[:, : load.budget], [END_THINK, 151657]).any(1)
    exact = tokens[still_open, load.budget] == END_THINK
    found.check("closes at their exact position", exact.mean(), 1)


def lateness(tokens: np.ndarray, budget: int) -> int | None:
    """By how many tokens the median close misses its budget, or None if most never come."""
    closed = (tokens == END_THINK).any(1)
    late = (tokens == END_THINK).argmax(1)[closed] - budget
    return int(np.median(late)) if closed.mean() > 0.5 else None


def measure(
    found: results.Results, case: results.Case, sides: dict[str, Worker], rounds: int
) -> None:
    load, ours = Load(case["requests"], case["temperature"]), sides["ours"]
    jobs = {
        f"{side}, {form}": (engine, partial(decode, form=form, load=load, prompts=load.prompts))
        for side, engine in sides.items()
        for form in FORMS[side]
    }
    outputs = {name: engine.result(job, Outputs.of) for name, (engine, job) in jobs.items()}
    check(found, ours, load, outputs)
    usage: dict[str, Usage] = {name: {} for name in jobs}
    runs = {name: engine.timed(job, usage[name]) for name, (engine, job) in jobs.items()}
    found.add(
        case | {"sglang": version("sglang")},
        in_turns(runs | {"ours, plain again": runs["ours, plain"]}, rounds),
        new_tokens=NEW_TOKENS,
        tokens_per_step=round(outputs["ours, plain"].tokens_per_step, 2),
        late={n: lateness(out.tokens, load.budget) for n, out in outputs.items() if "budget" in n},
        usage=usage,
    )


def measure_guided(
    found: results.Results, case: results.Case, sides: dict[str, Worker], rounds: int
) -> None:
    """Greedy guided decoding without and with a draft, for which it changes the weights."""
    load = Load(case["requests"], 0)
    for engine in sides.values():
        engine.ask(models.scale_embeddings)
    for scale in SCALES:
        job = partial(decode, form="guided", load=load, prompts=load.prompts, scale=scale)
        outputs = {name: engine.result(job, Outputs.of) for name, engine in sides.items()}
        for name, output in outputs.items():
            own, best = rescored(sides["no draft"], load, output, guidance_scale=scale)
            most = TOLERANCE * max(1, scale - 0.5)
            found.check(f"{name}, scale {scale}: a shortfall", (best - own).max(), -most, most)
        times = in_turns({name: engine.timed(job, {}) for name, engine in sides.items()}, rounds)
        pace = round(outputs["with the draft"].tokens_per_step, 2)
        found.add(case | {"scale": scale}, times, new_tokens=NEW_TOKENS, tokens_per_step=pace)


def main() -> None:
    parser = results.parser(__doc__, rounds=8)
    engines.add_options(parser, shape="0.6B")
    parser.add_argument("--speculative", action="store_true", help="with a draft of two layers")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0, 1.0])
    args = parser.parse_args()
    requests = (64 if args.speculative else 256) if GPU else 8
    case = {"shape": args.shape, "drafts": 3 * args.speculative, "requests": requests}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        model, options = models.write_model(Path(folder, "model"), args.shape), dict(OPTIONS)
        if args.speculative:
            options |= speculation(models.write_model(Path(folder, "draft"), args.shape, layers=2))
        options |= args.engine
        found = stack.enter_context(results.Results("decoding", args.data))
        sides = {}
        # The CPU has no strict thinking.
        for side in FORMS if GPU and not args.speculative else ("ours", "stock"):
            own = options | STRICT if side == "strict" else options
            sides[side] = stack.enter_context(Worker(engines.engine, model, side != "ours", **own))
        if args.speculative:
            alone = OPTIONS | {"max_running_requests": 64} | args.engine
            plain = stack.enter_context(Worker(engines.engine, model, False, **alone))
            plain.result(id)  # so that it has started before anything is timed
        for temperature in args.temperatures:
            measure(found, case | {"temperature": temperature}, sides, args.rounds)
        if args.speculative:
            guided = stack.enter_context(results.Results("guided_drafts", args.data))
            both = {"no draft": plain, "with the draft": sides["ours"]}
            measure_guided(guided, case, both, args.rounds)


if __name__ == "__main__":
    main()
