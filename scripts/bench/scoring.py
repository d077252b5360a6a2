"""Scoring 64 x 1,024 tokens through the real Engine, beside plain prefill and stock SGLang."""

import argparse
import base64
from functools import partial
from typing import Any

import numpy as np
from benchmark import Targets, header, row
from engines import VOCAB, Engine, Keep, add_options, generate, random_qwen3, take_turns

from sglang_ext import score

IDS = np.random.default_rng(0).integers(VOCAB, size=(64, 1024)).tolist()
FLAT = {"return_flat_raw_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}


def prefill(engine: Any) -> Any:
    return generate(engine, input_ids=IDS, sampling_params={"max_new_tokens": 1, "temperature": 0})


def native(engine: Any, k: int, count: int = len(IDS), **form: bool) -> Any:
    return generate(
        engine, input_ids=IDS[:count], sampling_params={"max_new_tokens": 0, "temperature": 0},
        return_logprob=True, logprob_start_len=0, top_logprobs_num=k, **form,
    )  # fmt: skip


def scored(engine: Any, k: int, count: int = len(IDS)) -> Any:
    return score(
        engine, [{"context": ids[:1], "continuation": ids[1:]} for ids in IDS[:count]], top_k=k
    )


def values(engine: Any, form: str, k: int) -> Keep:
    """The first items' logprobs and top logprobs, side by side."""
    if form == "score":
        return Keep([np.c_[s.logprobs, s.top_logprobs] for s in scored(engine, k, 9)])
    tables = []
    for reply in native(engine, k, 9, **FLAT if form == "flat" else {}):
        meta = reply["meta_info"]
        if form == "flat":
            data = base64.b64decode(meta["input_top_logprobs_val_flat_b64"])
            top = np.frombuffer(data, np.float32).reshape(-1, k)
        else:
            top = np.array(
                [[entry[0] for entry in line] for line in meta["input_top_logprobs"][1:]]
            )
        tables.append(np.c_[[entry[0] for entry in meta["input_token_logprobs"][1:]], top])
    return Keep(tables)


def measure(stock: Engine, ours: Engine, rounds: int) -> None:
    targets = Targets()
    expected = stock.run(partial(values, form="flat", k=20))[1]
    for engine, form in (stock, "lists"), (ours, "lists"), (ours, "flat"), (ours, "score"):
        found = engine.run(partial(values, form=form, k=20))[1]
        np.testing.assert_allclose(found, expected, atol=0.15)  # stock rounds logits to bf16

    quick: dict[Any, Any] = {
        "prefill": (stock, prefill),
        ("stock lists", 0): (stock, partial(native, k=0)),
    }
    quick |= {("score", k): (ours, partial(scored, k=k)) for k in (0, 20, 32, 128)}
    quick["our lists", 0] = ours, partial(native, k=0)
    slow: dict[Any, Any] = {
        ("stock flat", k): (stock, partial(native, k=k, **FLAT)) for k in (20, 128)
    }
    for name, engine in ("stock lists", stock), ("our lists", ours):
        slow |= {(name, k): (engine, partial(native, k=k)) for k in (20, 32)}
    take_turns(quick, 1)
    ms = take_turns(quick, rounds) | take_turns(slow, max(1, rounds // 7))

    print(f"\nPlain prefill: {ms['prefill'].undisturbed:.0f} ms")
    forms = "score", "our lists", "stock lists", "stock flat"
    header("k", *(f"{form}, ms" for form in forms), "score / prefill", "In whole runs")
    for k in 0, 20, 32, 128:
        times = [ms[form, k].undisturbed if (form, k) in ms else "" for form in forms]
        own = ms["score", k]
        row(k, *times, own.over(ms["prefill"]), own.spread_over(ms["prefill"]))
    own, theirs = ms["score", 0], ms["stock lists", 0]
    lists_gain = ms["stock lists", 32].over(ms["our lists", 32])
    print(f"\nscore / stock at k=0: {own.over(theirs):.3f}")
    print(f"The same in whole runs: {own.spread_over(theirs)}")
    print(f"Stock's lists / ours at k=32: {lists_gain:.2f}")
    targets.at_most("score / stock, k=0", own.over(theirs), 1)
    targets.at_most("score / prefill, k=20", ms["score", 20].over(ms["prefill"]), 1.3)
    targets.at_most("score / prefill, k=128", ms["score", 128].over(ms["prefill"]), 1.7)
    targets.at_least("stock's lists / ours, k=32", lists_gain, 2)
    targets.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    args = parser.parse_args()
    options = {"cuda_graph_backend_decode": "disabled"} | args.engine
    with (
        random_qwen3() as (model, _),
        Engine(model, stock=True, **options) as stock,
        Engine(model, stock=False, **options) as ours,
    ):
        measure(stock, ours, args.rounds)


if __name__ == "__main__":
    main()
