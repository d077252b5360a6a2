"""Real Engines for the benchmarks, with and without the plugin, each in a process of its own."""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from benchmark import DEVICE, GPU

VOCAB = 151936
Name = TypeVar("Name")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--engine", type=json.loads, default={}, metavar="JSON", help="further Engine options"
    )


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


def _serve(pipe: Connection, stock: bool, options: dict[str, Any]) -> None:
    os.environ["SGLANG_EXT_DISABLE"] = str(int(stock))
    import sglang

    engine = sglang.Engine(**options)
    while (job := pipe.recv()) is not None:
        engine.flush_cache()
        start = time.perf_counter()
        result = job(engine)
        elapsed = time.perf_counter() - start
        result = getattr(result, "reply", None)  # frees millions of tuples, between the timings
        pipe.send((elapsed * 1e3, result))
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

    def run(self, job: Callable[[Any], Any]) -> tuple[float, Any]:
        """Milliseconds, and what the job keeps."""
        self.pipe.send(job)
        return self.pipe.recv()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join()


def take_turns(
    variants: Mapping[Name, tuple[Engine, Callable[[Any], Any]]], rounds: int
) -> dict[Name, np.ndarray]:
    """Milliseconds in each round. The variants' order alternates, and the engines are warm."""
    samples: dict[Name, list[float]] = {name: [] for name in variants}
    for turn in range(rounds):
        for name in list(variants)[:: -1 if turn % 2 else 1]:
            engine, job = variants[name]
            samples[name].append(engine.run(job)[0])
    return {name: np.array(times) for name, times in samples.items()}


def median(samples: np.ndarray) -> float:
    """Ratios are taken within a round and then passed here, which cancels a host's slow drift."""
    return float(np.median(samples))


def quartiles(samples: np.ndarray) -> str:
    return "{:.2f} to {:.2f}".format(*np.percentile(samples, [25, 75]))
