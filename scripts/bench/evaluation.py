"""lm-eval's `hf` model beside `sglang-ext`, on three local tasks made from LAMBADA's passages."""

import argparse
import json
import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from bench import engines, results
from bench.models import SHAPES, write_checkpoint
from bench.paired import GPU, in_turns

_CHOICES, _ENDING_WORDS, _PASSAGES_PER_DOCUMENT = 4, 5, 20


def write_tasks(passages: list[str], count: int, folder: Path) -> list[str]:
    """No two tasks share a passage while there are enough, so the prefix cache gains nothing."""
    few = max(count // 4, _CHOICES)
    later = passages[::-1]
    halves = [text.rsplit(" ", _ENDING_WORDS) for text in later[:few]]
    endings = [" ".join(words) for _, *words in halves]
    prose = later[few : 2 * few]
    tasks: dict[str, dict[str, Any]] = {
        "last_word": {
            "output_type": "loglikelihood",
            "rows": [
                {"context": context, "target": f" {word}"}
                for context, word in (text.rsplit(" ", 1) for text in passages[:count])
            ],
        },
        "ending_choice": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "rows": [
                {"context": context, "choices": (endings * 2)[i : i + _CHOICES], "target": 0}
                for i, (context, *_) in enumerate(halves)
            ],
        },
        "rolling": {
            "output_type": "loglikelihood_rolling",
            "rows": [
                {"context": "", "target": "\n\n".join(prose[i : i + _PASSAGES_PER_DOCUMENT])}
                for i in range(0, len(prose), _PASSAGES_PER_DOCUMENT)
            ],
        },
    }
    for name, task in tasks.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(line) + "\n" for line in task.pop("rows")))
        task |= {
            "task": name, "dataset_path": "json", "test_split": "test",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
            "doc_to_text": "context", "doc_to_target": "target",
        }  # fmt: skip
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return list(tasks)


def run_task(model: Any, task: Any) -> tuple[float, dict[str, Any]]:
    """Milliseconds on an empty prefix cache, and lm-eval's metrics."""
    from lm_eval import evaluate

    if hasattr(model, "served"):
        model.served.target.flush_cache()
    start = time.perf_counter()
    [metrics] = evaluate(model, task, bootstrap_iters=0, log_samples=False)["results"].values()
    return (time.perf_counter() - start) * 1e3, metrics


def measure(
    found: results.Results, models: dict[str, Any], case: results.Case, task: Any, args: Any
) -> None:
    expected, metrics = (run_task(model, task)[1] for model in models.values())
    # In bfloat16, hf rounds its logits and the fused head does not.
    relative, absolute = (0.05, 0.02) if GPU else (1e-3, 0)
    for key in (key for key, value in expected.items() if isinstance(value, float)):
        agrees = math.isclose(expected[key], metrics[key], rel_tol=relative, abs_tol=absolute)
        found.check(f"{case}: {key} agrees", agrees, least=1)

    def with_batches_of(size: int) -> float:
        models["hf"].batch_size_per_gpu = size
        return run_task(models["hf"], task)[0]

    models["hf"].batch_size_per_gpu = best = min(args.batch_size, key=with_batches_of)
    runs = {side: partial(lambda m: run_task(m, task)[0], model) for side, model in models.items()}
    times = in_turns(runs, args.rounds)
    found.add(case, times, items=metrics["sample_len"], hf_batch_size=best)


def load_models(args: argparse.Namespace) -> dict[str, Any]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from sglang_ext.evaluation.model import SGLangExtLM

    dtype, device = ("bfloat16", "cuda") if GPU else ("float32", "cpu")
    loaders = {
        "hf": lambda: HFLM(args.model, dtype=dtype, device=device, batch_size=args.batch_size[0]),
        "sglang-ext": lambda: SGLangExtLM(args.model, **{"dtype": dtype} | args.engine),
    }
    models, warm_up = {}, [Instance("loglikelihood", {}, ("Warm", " up"), 0)]
    for name, load in loaders.items():
        start = time.perf_counter()
        models[name] = load()
        models[name].loglikelihood(warm_up)
        print(f"{name} started in {time.perf_counter() - start:.1f} s, in {dtype} on {device}")
    return models


def main() -> None:
    from lm_eval.tasks import TaskManager

    engines.add_options(parser := results.parser(__doc__, rounds=6))
    parser.add_argument("lambada", type=Path, help="the path of lambada_test.jsonl")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--passages", type=int, default=48, help="for the last-word task")
    parser.add_argument("--shape", choices=SHAPES, help="random weights, and --model's tokenizer")
    parser.add_argument("--task", action="append", help="only this one")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[8], help="hf takes its best")
    args = parser.parse_args()
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # the files are local
    with args.lambada.open(encoding="utf-8") as file:
        passages = [json.loads(line)["text"] for line in file]
    with (
        tempfile.TemporaryDirectory() as temporary,
        results.Results("evaluation", args.data) as found,
    ):
        folder = Path(temporary)
        names = write_tasks(passages, args.passages, folder)
        if args.shape:
            args.model = write_checkpoint(folder / "model", args.shape, args.model)
        models = load_models(args)
        tasks = TaskManager(include_path=str(folder), include_defaults=False)
        for name in args.task or names:
            case = {"task": name} | ({"shape": args.shape} if args.shape else {})
            measure(found, models, case, tasks.load([name]), args)


if __name__ == "__main__":
    main()
