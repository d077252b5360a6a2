"""Block diffusion through the real Engine, beside stock SGLang's `LowConfidence`."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import engines, models, results
from bench.engines import Engine, generate
from bench.paired import GPU, in_turns

PROMPTS = np.random.default_rng(0).integers(models.THINK, size=(64 if GPU else 4, 16)).tolist()
NEW_TOKENS = 64 if GPU else 8
OPTIONS = {"max_running_requests": 128, "cuda_graph_backend_prefill": "disabled"}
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
    return generate(engine, input_ids=PROMPTS, sampling_params=sampling, return_logprob=traced)


def tokens_and_steps(replies: list[dict[str, Any]]) -> tuple[np.ndarray, list[int]]:
    last = [max(reply["meta_info"].get("first_unmask_steps", [0])) for reply in replies]
    return np.array([reply["output_ids"] for reply in replies]), last


def measure(found: results.Results, shape: str, stock: Engine, ours: Engine, rounds: int) -> None:
    jobs = {
        form: (stock if form == "LowConfidence" else ours, partial(decode, form=form))
        for form in FORMS
    }
    (theirs, _), (greedy, _), (_, last) = (
        e.result(job, tokens_and_steps) for e, job in jobs.values()
    )
    # A near tie in bfloat16 may part two runs, so only their first blocks must mostly agree.
    found.at_least("greedy tokens equal to stock's", (greedy == theirs)[:, :4].mean(), 0.8)
    found.at_least("steps per sampled token", np.mean(last) / NEW_TOKENS, 0.95)
    runs = {form: engine.timed(job) for form, (engine, job) in jobs.items()}
    times = in_turns(runs | {"LowConfidence again": runs["LowConfidence"]}, rounds)
    case = {"shape": shape, "requests": len(PROMPTS), "sglang": ours.release()}
    found.add(case, times, new_tokens=NEW_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_options(parser, rounds=8)
    engines.add_options(parser, shape="1.7B")
    args = parser.parse_args()
    found, options = results.Results("remasking", args.data), OPTIONS | args.engine
    with tempfile.TemporaryDirectory() as folder:
        model = models.write_model(Path(folder), args.shape, architecture="SDARForCausalLM")
        with (
            Engine(model, True, dllm_algorithm="LowConfidence", **options) as stock,
            Engine(model, False, dllm_algorithm="Remasking", **options) as ours,
        ):
            measure(found, args.shape, stock, ours, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
