"""Real Engines for the benchmarks, with and without the plugin, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from benchmark import DEVICE, GPU
from stopwatch import Stopwatch, Times

VOCAB = 151936
Name = TypeVar("Name")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=14)
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="further Engine options"
    )


def add_decoding_option(parser: argparse.ArgumentParser) -> None:
    modes = ["plain", "speculative"]
    parser.add_argument("--decoding", nargs="+", choices=modes, default=modes)


@contextmanager
def random_qwen3(architecture: str = "Qwen3ForCausalLM") -> Iterator[tuple[str, str]]:
    """Folders of a random model of Qwen3-0.6B's shape, and of its first two layers as a draft.

    Large embeddings let the draft agree with the model about half the time. Without a GPU the model
    is tiny, which rehearses a benchmark's checks and says nothing of its targets.
    """
    from transformers import Qwen3Config, Qwen3ForCausalLM

    width, layers, heads = (1024, 28, 16) if GPU else (64, 2, 2)
    config = Qwen3Config(
        vocab_size=VOCAB, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=heads // 2, head_dim=128,
        max_position_embeddings=4096, tie_word_embeddings=False, eos_token_id=1,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = Qwen3ForCausalLM(config).bfloat16()
    model.model.embed_tokens.weight.data *= 400
    model.lm_head.weight.data *= 3
    with tempfile.TemporaryDirectory() as target, tempfile.TemporaryDirectory() as draft:
        model.save_pretrained(target)
        saved = Path(target, "config.json")
        saved.write_text(saved.read_text().replace("Qwen3ForCausalLM", architecture))
        model.model.layers = model.model.layers[:2]
        model.config.num_hidden_layers, model.config.layer_types = 2, config.layer_types[:2]
        model.save_pretrained(draft)
        yield target, draft


def decoding_options(mode: str, draft: str) -> dict[str, Any]:
    """Engine options for a mode of `--decoding`."""
    return speculation(draft) if mode == "speculative" else {}


def speculation(draft: str) -> dict[str, Any]:
    """Engine options for a chain of three drafts."""
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": draft,
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    }


def generate(engine: Any, **fields: Any) -> list[dict[str, Any]]:
    """`Engine.generate`, with the flat output forms that it has no arguments for."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    replies = engine.tokenizer_manager.generate_request(GenerateReqInput(**fields), None)
    return engine.loop.run_until_complete(anext(replies))


def _schedule(watch: Stopwatch, *args: Any, **kwargs: Any) -> None:
    """SGLang's scheduler process, which marks the launch of each batch."""
    from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

    Scheduler.run_batch = watch.marking(Scheduler.run_batch)
    run_scheduler_process(*args, **kwargs)


def _serve(pipe: Connection, stock: bool, options: dict[str, Any]) -> None:
    os.environ["SGLANG_EXT_DISABLE"] = str(int(stock))
    from sglang.srt.entrypoints import engine as entry

    watch = Stopwatch()
    entry.Engine.run_scheduler_process_func = staticmethod(partial(_schedule, watch))
    engine = entry.Engine(**options)
    engine.freeze_gc()  # as `launch_server` does
    while (job := pipe.recv()) is not None:
        engine.flush_cache()
        watch.start()
        result = job(engine)
        marks = watch.stop()
        result = getattr(result, "reply", None)  # frees millions of tuples, between the timings
        pipe.send((marks, result))
    engine.shutdown()


class Keep:
    """Wraps a job's result that is to be sent back. Timed jobs send back nothing."""

    def __init__(self, reply: Any) -> None:
        self.reply = reply


class Engine:
    """Runs jobs, which are picklable functions of an SGLang Engine, on an empty prefix cache."""

    def __init__(self, model: str, stock: bool, **options: Any) -> None:
        settings = {
            "model_path": model, "skip_tokenizer_init": True, "max_total_tokens": 80000,
            "max_running_requests": 64, "random_seed": 0, "sleep_on_idle": True,
        }  # fmt: skip
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.process = spawn.Process(target=_serve, args=(theirs, stock, settings | options))
        self.process.start()
        theirs.close()

    def run(self, job: Callable[[Any], Any]) -> tuple[np.ndarray, Any]:
        """The stopwatch's marks, and what the job keeps."""
        self.pipe.send(job)
        return self.pipe.recv()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join()


def compare_sampled(
    engine: Engine, free: Callable[..., Any], paid: Callable[..., Any], rounds: int
) -> tuple[Times, Times]:
    """Two jobs at temperature 0.7. Under speculation, no two such runs launch the same batches."""
    variants = {job: (engine, partial(job, temperature=0.7)) for job in (free, paid)}
    engine.run(variants[paid][1])
    ms = take_turns(variants, rounds)
    return ms[free], ms[paid]


def take_turns(
    variants: Mapping[Name, tuple[Engine, Callable[[Any], Any]]], rounds: int
) -> dict[Name, Times]:
    """The variants' order alternates from round to round. The engines must be warm."""
    runs: dict[Name, list[np.ndarray]] = {name: [] for name in variants}
    for turn in range(rounds):
        for name in list(variants)[:: -1 if turn % 2 else 1]:
            engine, job = variants[name]
            runs[name].append(engine.run(job)[0])
    return {name: Times.of(marks) for name, marks in runs.items()}
