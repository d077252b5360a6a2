"""Output logprobs on a GPU, beside stock SGLang: the step alone, then through the real Engine."""

import argparse
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from benchmark import GPU, Targets, header, interleaved_ms, row
from engines import (
    VOCAB,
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

from sglang_ext.srt.layers.logprobs import record_layout
from sglang_ext.srt.layers.logprobs.records import Accepted, StepScorer

PROMPTS = np.random.default_rng(0).integers(VOCAB, size=(64, 64)).tolist()
NEW_TOKENS = 256 if GPU else 8
# Form and k: the least share of the throughput without logprobs.
LIMITS = {("arrays", 0): 0.97, ("arrays", 20): 0.90, ("lists", 20): 0.75}


def step_alone(targets: Targets, k: int, temperature: float) -> None:
    """128 requests of width 4, with half of the rows accepted."""
    from sglang.srt.layers.logprob_processor import compute_spec_logprobs

    requests, width = 128, 4
    with torch.device("cuda"):
        logits = (torch.randn(requests * width, VOCAB) * 2).bfloat16().float()
        tokens = torch.randint(VOCAB, (requests * width,), dtype=torch.int32)
        lengths = torch.tensor([1, 3], dtype=torch.int32).repeat(requests // 2)
        kept = torch.arange(width) < lengths[:, None]
        rows = torch.arange(requests * width, dtype=torch.int32).view(-1, width).where(kept, -1)
        temperatures = torch.full((requests,), temperature or 1.0)
        no_candidates = torch.zeros(requests, 0, dtype=torch.int64)
    sampling = SimpleNamespace(is_all_greedy=not temperature, temperatures=temperatures[:, None])
    batch = SimpleNamespace(
        seq_lens=lengths,
        sampling_info=sampling,
        top_logprobs_nums=[k] * requests,
        token_ids_logprobs=None,
    )
    output = SimpleNamespace(next_token_logits=logits)
    stock = partial(compute_spec_logprobs, batch, output, tokens, accept_index=rows)
    ours = partial(
        StepScorer(temperatures, k, no_candidates), logits, tokens, Accepted(rows, lengths)
    )

    stock()
    found = record_layout.unpack(ours()[kept].cpu().numpy().tobytes(), k, 0)
    np.testing.assert_allclose(found["logprobs"], output.next_token_logprobs[kept].cpu(), atol=1e-4)
    if k:
        top = torch.stack(output.next_token_top_logprobs_val)[kept.flatten()]
        np.testing.assert_allclose(found["top_logprobs"], top.cpu(), atol=1e-4)

    graph, copy = torch.cuda.CUDAGraph(), torch.empty_like(logits)
    with torch.cuda.graph(graph):
        ours()
    variants: dict[str, Any] = {
        "stock": stock,
        "ours": ours,
        "kernels": graph.replay,
        "copy": partial(copy.copy_, logits),
    }
    ms = interleaved_ms(variants, rounds=9, calls=20)
    # A copy moves the logits twice, and the accepted rows are half of them.
    floor = ms["copy"] / 4
    row(
        k,
        temperature,
        ms["stock"],
        ms["ours"],
        ms["stock"] / ms["ours"],
        ms["kernels"],
        floor,
        floor / ms["kernels"],
    )
    targets.at_least(
        f"step, k={k}, temperature {temperature}: SGLang / ours", ms["stock"] / ms["ours"], 5
    )


def decode(
    engine: Any, form: str | None, k: int = 0, new: int = NEW_TOKENS, temperature: float = 0
) -> Any:
    sampling: dict[str, Any] = {"max_new_tokens": new, "ignore_eos": True}
    sampling["temperature"] = temperature
    if form == "arrays":
        sampling["custom_params"] = {"logprob_arrays": True}
    return generate(
        engine, input_ids=PROMPTS, sampling_params=sampling, return_logprob=form is not None,
        top_logprobs_num=k, return_flat_raw_output_top_logprobs=form == "flat",
        return_flat_raw_top_logprobs_b64=form == "flat",
    )  # fmt: skip


def values(engine: Any, form: str) -> Keep:
    """Tokens, top logprobs and tokens per step of a short run."""
    replies = decode(engine, form, k=20, new=24)
    metas = [reply["meta_info"] for reply in replies]
    if form == "arrays":
        top = [meta["logprob_arrays"]["output"]["top_logprobs"] for meta in metas]
    else:
        top = [
            [[entry[0] for entry in line] for line in meta["output_top_logprobs"]] for meta in metas
        ]
    pace = np.mean([meta.get("spec_accept_length", 1) for meta in metas])
    return Keep((np.array([reply["output_ids"] for reply in replies]), np.array(top), pace))


def through_engine(targets: Targets, mode: str, stock: Engine, ours: Engine, rounds: int) -> None:
    expected_ids, expected, pace = stock.run(partial(values, form="lists"))[1]
    for form in "arrays", "lists":
        ids, found, _ = ours.run(partial(values, form=form))[1]
        same = (ids == expected_ids).cumprod(1).astype(bool)  # a bf16 near-tie may part two runs
        assert same.mean() > 0.5
        np.testing.assert_allclose(found[same], expected[same], atol=0.15)

    def report(server: str, form: str, k: object, free: Times, times: Times) -> None:
        speed = len(PROMPTS) * NEW_TOKENS / times.undisturbed * 1e3
        row(mode, float(pace), server, form, k, speed, free.over(times), free.spread_over(times))

    plain, none = partial(decode, form=None), ("none", "")
    mine: dict[Any, Any] = {none: (ours, plain)}
    mine |= {key: (ours, partial(decode, form=key[0], k=key[1])) for key in LIMITS}
    mine["none, again", ""] = ours, plain  # its share shows the noise
    theirs: dict[Any, Any] = {none: (stock, plain)}
    theirs |= {
        key: (stock, partial(decode, form=key[0], k=key[1]))
        for key in [("lists", 0), ("lists", 20), ("flat", 20)]
    }
    stock.run(plain), ours.run(plain)
    for name, variants, turns in ("ours", mine, rounds), ("stock", theirs, max(1, rounds // 7)):
        ms = take_turns(variants, turns)
        for (form, k), times in ms.items():
            report(name, form, k, ms[none], times)
            if name == "ours" and (form, k) in LIMITS:
                targets.at_least(f"{mode}, {form}, k={k}", ms[none].over(times), LIMITS[form, k])
    if mode == "plain":
        arrays = partial(decode, form="arrays")
        report("ours", "arrays, sampled", 0, *compare_sampled(ours, plain, arrays, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    add_decoding_option(parser)
    args = parser.parse_args()
    targets = Targets()
    with ExitStack() as stack:
        model, draft = stack.enter_context(random_qwen3())
        pairs = {}
        for mode in sorted(set(args.decoding)):
            options = {"max_total_tokens": 32000} | decoding_options(mode, draft) | args.engine
            pairs[mode] = [
                stack.enter_context(Engine(model, stock, **options)) for stock in (True, False)
            ]
        for pair in pairs.values():
            for engine in pair:
                engine.run(partial(decode, form=None, new=8))
        measure(targets, pairs, args.rounds)
    targets.finish()


def measure(targets: Targets, pairs: dict[str, list[Engine]], rounds: int) -> None:
    header(
        "k",
        "Temperature",
        "SGLang, ms",
        "Ours, ms",
        "Speed-up",
        "Our kernels, ms",
        "One read, ms",
        "Share of bandwidth",
    )
    for k in (0, 20) if GPU else ():
        for temperature in 0, 0.7:
            step_alone(targets, k, temperature)
    header(
        "Decoding",
        "Tokens per step",
        "Server",
        "Form",
        "k",
        "Tokens per second",
        "Share",
        "In whole runs",
    )
    for mode, (stock, ours) in pairs.items():
        through_engine(targets, mode, stock, ours, rounds)


if __name__ == "__main__":
    main()
