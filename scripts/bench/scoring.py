"""Scoring through real Engines and servers, beside its floors and stock SGLang.

The workload short_rows times the command, and the others the Engine.
"""

import tempfile
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from bench import engines, models, results, workloads
from bench.engines import Worker
from bench.paired import Usage, in_turns, ratio
from bench.results import BASELINE
from bench.workloads import Trial

ON_ENGINES = {
    "documents": workloads.documents,
    "short_items": workloads.short_items,
    "item_sizes": workloads.item_sizes,
    "many_items": workloads.many_items,
    "hidden_states": workloads.hidden_states,
}


def measure(found: results.Results, trial: Trial, sides: dict[str, Worker], rounds: int) -> None:
    """A baseline repeats each of our variants whose results are checked."""
    variants = {}
    for name, variant in trial.variants.items():
        variants[name] = variant
        if "baseline" in sides and variant.side == "ours" and variant.digest:
            variants[name + BASELINE] = variant._replace(side="baseline", like=name)
    tables = {name: sides[v.side].result(v.job, v.digest) for name, v in variants.items()}
    gaps = {}
    for name, variant in variants.items():
        if variant.like:
            gaps[name] = round(float(trial.distance(tables[name], tables[variant.like])), 4)
            found.check(f"{trial.case}: {name} against {variant.like}", gaps[name], most=trial.most)
    variants = {name: variant for name, variant in variants.items() if variant.timed}
    usage: dict[str, Usage] = {name: {} for name in variants}
    runs = {name: sides[v.side].timed(v.job, usage[name]) for name, v in variants.items()}
    times = in_turns(runs, rounds)
    found.add(trial.case, times, sglang=version("sglang"), gaps=gaps, usage=usage)
    for name in (name for name in times if name + BASELINE in times):
        print(f"  {name}, over the baseline's time: {ratio(times, name, name + BASELINE)}")


def main() -> None:
    parser = results.parser(__doc__, rounds=8)
    parser.add_argument("workloads", nargs="+", choices=[*ON_ENGINES, "short_rows"])
    engines.add_options(parser, shape="0.6B")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout to time")
    parser.add_argument("--lambada", type=Path, metavar="FILE", help="the text for short_rows")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="for short_rows")
    args = parser.parse_args()
    if (served := "short_rows" in args.workloads) and (args.workloads[1:] or not args.lambada):
        parser.error("short_rows runs alone, and needs --lambada")
    checkouts = {"ours": engines.CHECKOUT, "stock": not served and engines.CHECKOUT}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if served:
            model = models.write_checkpoint(folder / "model", args.shape, args.tokenizer)
            trials = {"short_rows": workloads.short_rows(args.shape, args.lambada, model, folder)}
        else:
            model = models.write_model(folder, args.shape)
            trials = {name: ON_ENGINES[name](args.shape) for name in args.workloads}
        sides = {}
        if served:  # with the server's weights and prefix cache
            options = {"load_format": "auto", "disable_radix_cache": False} | args.engine
            sides["engine"] = stack.enter_context(Worker(engines.engine, model, False, **options))
        for side, checkout in (checkouts | {"baseline": args.baseline}).items():
            if checkout:
                start, stock = engines.server if served else engines.engine, side == "stock"
                options = {"enable_return_hidden_states": stock and "hidden_states" in trials}
                worker = Worker(start, model, stock, checkout=checkout, **options | args.engine)
                sides[side] = stack.enter_context(worker)
        for name, each in trials.items():
            found = stack.enter_context(results.Results(name, args.data))
            for trial in each:
                if args.engine.get("disable_radix_cache") is False:
                    trial.case["cache"] = True
                measure(found, trial, sides, args.rounds)


if __name__ == "__main__":
    main()
