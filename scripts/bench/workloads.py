"""What the scoring benchmark runs. A workload yields a trial for each of its cases."""

import base64
import contextlib
import gc
import io
import json
import os
import uuid
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench import models
from bench.engines import Job, generate
from bench.paired import GPU
from bench.results import Case
from sglang_ext import cli, score

LONG, FEW, ROW_TOKENS = (1024, 1024, 1 << 20) if GPU else (128, 64, 1 << 12)
FLAT = {"return_flat_raw_top_logprobs": True, "return_flat_raw_top_logprobs_b64": True}


class Variant(NamedTuple):
    side: str  # "ours" or "stock", or "engine" beside our server
    job: Job
    digest: Callable[[Any], np.ndarray] | None = None  # a sample of the job's results
    like: str | None = None  # the variant whose sample it must match
    timed: bool = True


def largest_gap(table: np.ndarray, expected: np.ndarray) -> float:
    return np.abs(table - expected[..., : table.shape[-1]]).max()


class Trial(NamedTuple):
    case: Case
    variants: dict[str, Variant]  # the floor comes first
    distance: Callable[[np.ndarray, np.ndarray], Any] = largest_gap
    most: float = 0.25  # stock rounds logits to bf16


class Items(NamedTuple):
    contexts: int
    shared: int  # the tokens of a context that no choice scores
    choices: tuple[int, ...]  # the tokens of each continuation of a context

    @lru_cache(2)  # noqa: B019 - so that no timed run makes them
    def drawn(self) -> list[dict[str, list[int]]]:
        draw: Any = partial(np.random.default_rng(0).integers, models.THINK)
        return [
            {"context": context, "continuation": draw(size=length).tolist()}
            for context in draw(size=(self.contexts, self.shared + 1)).tolist()
            for length in self.choices
        ]

    def as_documents(self) -> "Items":
        return Items(self.contexts * (self.shared + sum(self.choices)) // LONG, 0, (LONG,))


def scored(engine: Any, items: Items, **asked: Any) -> Any:
    """A new salt keeps a run from finding an earlier one in the prefix cache, if that is on."""
    return score(engine, items.drawn(), cache_salt=uuid.uuid4().hex, **asked)


def prefill(
    engine: Any, items: Items, new: int = 1, part: slice = slice(None), **asked: Any
) -> Any:
    ids = [item["context"] + item["continuation"] for item in items.drawn()[part]]
    sampling = {"max_new_tokens": new, "temperature": 0}
    return generate(
        engine, input_ids=ids, sampling_params=sampling, cache_salt=uuid.uuid4().hex, **asked
    )


def listed(engine: Any, items: Items, k: int, flat: bool = True, **asked: Any) -> Any:
    asked |= {"return_logprob": True, "logprob_start_len": items.shared, "top_logprobs_num": k}
    asked |= FLAT if flat and k else {}
    return prefill(engine, items, new=0, **asked)


def sample(count: int) -> range:
    """Return the items whose results are checked. An odd step meets each of four choices."""
    return range(0, count, count // 5 | 1)


def alone(engine: Any, items: Items, k: int) -> list[Any]:
    """Return the replies to the sample, each from a call of its own, and None for the others."""
    replies: list[Any] = [None] * len(items.drawn())
    for index in sample(len(replies)):
        [replies[index]] = listed(engine, items, k, part=slice(index, index + 1))
    return replies


def logprobs(replies: list[Any]) -> np.ndarray:
    """Return the sample's logprobs and top logprobs, whichever form they came in."""

    def table(reply: Any) -> np.ndarray:
        if not isinstance(reply, dict):
            return np.column_stack([reply.logprobs, *filter(np.ndim, [reply.top_logprobs])])
        meta = reply["meta_info"]
        own = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        if flat := meta.get("input_top_logprobs_val_flat_b64"):
            return np.c_[own, np.frombuffer(base64.b64decode(flat), "f4").reshape(len(own), -1)]
        rows = meta.get("input_top_logprobs", [None])[1:] or [[]] * len(own)
        return np.c_[own, [[entry[0] for entry in row] for row in rows]]

    return np.stack([table(replies[index]) for index in sample(len(replies))])


def documents(shape: str) -> Iterator[Trial]:
    items, top = Items(FEW // 32, 0, (LONG - 1,)), "stock, flat, k=20"
    plain = Variant("stock", partial(prefill, items=items))
    variants = {
        "prefill": plain,
        "prefill again": plain,
        "matmuls": Variant("stock", partial(models.matmuls, shape=shape, rows=FEW // 32 * LONG)),
        top: Variant("stock", partial(listed, items=items, k=20), logprobs),
        "stock, k=0": Variant("stock", partial(listed, items=items, k=0), logprobs, top),
        "score, k=0": Variant("ours", partial(scored, items=items), logprobs, top),
        "score, k=20": Variant("ours", partial(scored, items=items, top_k=20), logprobs, top),
        "our lists, k=20": Variant(
            "ours", partial(listed, items=items, k=20, flat=False), logprobs, top
        ),
    }
    yield Trial({"shape": shape}, variants)


def beside_documents(shape: str, work: str, items: Items, k: int, stock: bool = True) -> Trial:
    variants = {
        "documents": Variant("ours", partial(scored, items=items.as_documents(), top_k=k)),
        "ours": Variant("ours", partial(scored, items=items, top_k=k), logprobs, "alone"),
        "alone": Variant("stock", partial(alone, items=items, k=k), logprobs, timed=False),
    }
    if stock:
        variants["stock"] = Variant("stock", partial(listed, items=items, k=k), logprobs, "alone")
    return Trial({"shape": shape, "work": work, "k": k}, variants)


def short_items(shape: str) -> Iterator[Trial]:
    works = {"items": Items(FEW, 0, (32,)), "questions": Items(FEW // 16, 488, (6,) * 4)}
    return (beside_documents(shape, *work, k) for work in works.items() for k in (0, 20))


def item_sizes(shape: str) -> Iterator[Trial]:
    """Stock takes up to ten times as long, so it runs only the smallest work."""
    works = {
        f"{FEW // 2} questions of 48": Items(FEW // 2, 48, (4,) * 4),
        f"{FEW // 2} questions of 500": Items(FEW // 2, 496, (4,) * 4),
        f"{8 * FEW:,} items of 32": Items(8 * FEW, 0, (32,)),
        f"{8 * FEW:,} items of 8": Items(8 * FEW, 0, (8,)),
    }
    for number, work in enumerate(works.items()):
        yield beside_documents(shape, *work, k=20, stock=not number)


def many_items(shape: str) -> Iterator[Trial]:
    jobs = {n: partial(scored, items=Items(n, 0, (32,)), top_k=20) for n in (FEW, 10 * FEW)}
    variants = {f"{n:,} items of 32": Variant("ours", job) for n, job in jobs.items()}
    yield Trial({"shape": shape}, variants)


def states(replies: list[Any]) -> np.ndarray:
    """Return two documents' hidden states. Stock's last one scores nothing, and is left out."""
    if isinstance(replies[0], dict):
        return np.array([reply["meta_info"]["hidden_states"][0][:-1] for reply in replies[:2]])
    return np.stack([reply.hidden_states for reply in replies[:2]])


def hidden_states(shape: str) -> Iterator[Trial]:
    """Stock makes a Python float of each number, so it gets only two documents."""
    for count in 2, FEW // 32 if GPU else 3:
        items, ours = Items(count, 0, (LONG - 1,)), "score, with hidden states"
        asked: dict[str, Any] = {"items": items, "return_hidden_states": True}
        variants = {
            "prefill": Variant("ours", partial(prefill, items=items)),
            ours: Variant("ours", partial(scored, **asked), states),
        }
        if count == 2:
            job = partial(prefill, **asked)
            variants["stock, with hidden states"] = Variant("stock", job, states, ours)
        case = {"shape": shape, "documents": count}
        yield Trial(case, variants, lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), 0.05)


def command(url: str, path: Path, k: int) -> tuple[str, Path]:
    output = path.with_suffix(f".{os.getpid()}.parquet")
    with contextlib.redirect_stderr(io.StringIO()):
        cli.main(["score", str(path), f"--url={url}", f"--top-k={k}", f"--output={output}"])
    return url, output


def written(run: tuple[str, Path]) -> np.ndarray:
    """Return the logprobs of a few rows, once they match those of a call too small to be packed."""
    table = pq.read_table(run[1])
    rows = table.take(np.arange(0, len(table), len(table) // 16)).to_pylist()
    found = np.concatenate([row["score"]["logprobs"] for row in rows])
    alone = score(run[0], [{"continuation": row["text"]} for row in rows])
    assert largest_gap(found, np.concatenate([each.logprobs for each in alone])) < 0.25
    gc.freeze()  # the command's own process holds neither torch nor transformers
    return found


def short_rows(shape: str, lambada: Path, model: str, folder: Path) -> Iterator[Trial]:
    from transformers import AutoTokenizer

    with lambada.open(encoding="utf-8") as file:
        text = " ".join(json.loads(line)["text"] for line in file)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = np.resize(tokenizer.encode(text, verbose=False), ROW_TOKENS)
    paths = {length: folder / f"{length}.parquet" for length in (LONG, 32)}
    for length, path in paths.items():
        pq.write_table(pa.table({"text": tokenizer.batch_decode(ids.reshape(-1, length))}), path)
    items = Items(ROW_TOKENS // LONG, 0, (LONG,))
    for k in 0, 20:
        variants = {"the Engine on ids": Variant("engine", partial(scored, items=items, top_k=k))}
        for length, path in paths.items():
            job = partial(command, path=path, k=k)
            variants[f"rows of {length:,}"] = Variant("ours", job, written)
        yield Trial({"shape": shape, "tokens": ROW_TOKENS, "k": k}, variants)
