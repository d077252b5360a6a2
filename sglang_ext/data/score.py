"""The step between reading and writing: rows in, and the same rows with results out."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sglang_ext.api.errors import Code
from sglang_ext.api.limits import size
from sglang_ext.api.results import ARRAYS, Score
from sglang_ext.client import batching, pipeline
from sglang_ext.client.client import Client
from sglang_ext.data.rows import Fields, Row
from sglang_ext.data.witness import Witness


@dataclass(frozen=True)
class Scoring:
    """The command's options for scoring, under the names of its flags."""

    top_k: int = 0
    candidate_ids: list[int] | None = None
    entropy: bool = False
    ranks: bool = False
    input_ids: bool = False
    hidden_states: bool = False
    temperature: float = 1.0
    guidance_scale: float = 1.0
    scored_turns: str | None = None
    stride: int | None = None
    window: int | None = None
    lora_path: str | None = None

    def blank(self) -> Score:
        """Return a result with the arrays that these options ask for."""
        fields = self.call_fields()
        asked = {k: x for k, x in ARRAYS.items() if x.option is None or fields[x.option]}
        arrays: Any = {name: np.zeros([1] * x.ndim, x.dtype) for name, x in asked.items()}
        return Score(sum_logprob=0, is_greedy=False, weight_version=None, **arrays)

    def call_fields(self) -> dict[str, Any]:
        """Return the fields of each call, in which `entropy` is `return_entropy`, and so on."""
        own = {k: v for k, v in vars(self).items() if k not in ("stride", "window")}
        fields = {f"return_{k}" if isinstance(v, bool) else k: v for k, v in own.items()}
        return fields | {"scored_turns": self.scored_turns or "all"}


def scored(
    rows: Iterable[Row],
    client: Client,
    scoring: Scoring,
    witness: Witness,
    concurrency: int,
    background: bool = True,
) -> Generator[list[Row], None, None]:
    """Yield the rows in order, a call at a time, each with its results or its error.

    With `background`, a thread reads `rows`, so that results come while a pipe is silent.
    """
    fields = scoring.call_fields() | {"on_error": "skip"}
    windows = client.backend.run(client.windows(scoring.stride, scoring.window))
    send = partial(windows.score, client.send_all) if windows else client.send

    async def score_call(call: list[Row]) -> list[Row]:
        good = [row for row in call if row.error is None]
        if items := [item for row in good for item in row.items.values()]:
            results = iter(await send(items, fields))
            for row in good:
                _fill(row, {name: next(results) for name in row.items}, windows is None)
            if client.same_model:
                await witness.check(good, client, send, fields)
        return call

    width = batching.width(fields)
    calls = batching.split(rows, lambda row: _row_size(row, width), width)
    return pipeline.in_order(client.backend.run, score_call, calls, concurrency, background)


def _fill(row: Row, results: dict[str, Fields], suggest_stride: bool) -> None:
    """Give a row its results, or the error of its first bad item. An empty item spares the rest."""
    row.results = {name: Score(**x) for name, x in results.items() if "error" not in x}
    for name in (name for name in results if name not in row.results):
        error = results[name]["error"]
        row.error = f"{name}: {error['message']}" if len(results) > 1 else error["message"]
        row.error_code = error["code"]
        if suggest_stride and row.error_code == Code.TOO_LONG:
            row.error += "; --stride scores long items"
        if row.error_code != Code.EMPTY:
            row.results = {}
            return


def _row_size(row: Row, width: int) -> int:
    """Columns that are only carried along count too, up to about 2 MB in a call."""
    tokens = sum(map(size, row.items.values()))
    try:
        return max(tokens, size(row.fields) // max(2, width // 4))
    except RecursionError:
        return tokens
