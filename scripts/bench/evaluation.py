"""lm-eval's `hf` model beside `sglang-ext`, on three local tasks made from LAMBADA's passages."""

import argparse
import json
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from benchmark import header, row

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


def measure(model: Any, folder: Path, name: str) -> tuple[float, dict[str, Any]]:
    """Seconds, without the loading of the task, and lm-eval's results."""
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    task = TaskManager(include_path=str(folder), include_defaults=False).load([name])
    start = time.perf_counter()
    results = evaluate(model, task, bootstrap_iters=0, log_samples=False)["results"][name]
    return time.perf_counter() - start, results


def load_models(args: argparse.Namespace, gpu: bool) -> dict[str, Any]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from sglang_ext.evaluation.model import SGLangExtLM

    dtype, device = ("bfloat16", "cuda") if gpu else ("float32", "cpu")
    loaders = {
        "hf": lambda: HFLM(args.model, dtype=dtype, device=device, batch_size=args.batch_size),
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lambada", type=Path, help="the path of lambada_test.jsonl")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--passages", type=int, default=200, help="for the last-word task")
    parser.add_argument("--batch-size", type=int, default=8, help="of the hf model")
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="further Engine options"
    )
    args, gpu = parser.parse_args(), torch.cuda.is_available()
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # the files are local
    with args.lambada.open(encoding="utf-8") as file:
        passages = [json.loads(line)["text"] for line in file]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        names = write_tasks(passages, args.passages, folder)
        models = load_models(args, gpu)
        found = {task: [measure(m, folder, task) for m in models.values()] for task in names}

    header("Task", "Items", "hf, s", "sglang-ext, s", "hf / sglang-ext")
    for task, ((theirs, results), (ours, _)) in found.items():
        row(task, results["sample_len"], theirs, ours, theirs / ours)
    # In bfloat16, hf rounds its logits and the fused head does not.
    relative, absolute = (0.05, 0.02) if gpu else (1e-3, 0)
    header("Task", "Metric", *models)
    misses = []
    for task, ((_, expected), (_, results)) in found.items():
        for metric in (key for key, value in expected.items() if isinstance(value, float)):
            pair = expected[metric], results[metric]
            row(task, metric.removesuffix(",none"), *(f"{value:.4f}" for value in pair))
            if not math.isclose(*pair, rel_tol=relative, abs_tol=absolute):
                misses.append(f"{task} {metric}")
    if misses:
        raise SystemExit(f"\nThe models disagree on {', '.join(misses)}")
    print("\nEvery metric agrees.")


if __name__ == "__main__":
    main()
