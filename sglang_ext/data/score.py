"""The step between reading and writing: rows in, and the same rows with results out."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sglang_ext.api.errors import Code
from sglang_ext.api.limits import size
from sglang_ext.api.results import ARRAYS, Score
from sglang_ext.api.scoring import parse_request
from sglang_ext.client import batching, pipeline
from sglang_ext.client.client import Client
from sglang_ext.client.windows import Send
from sglang_ext.data.read.layouts import Layout
from sglang_ext.data.results import ChoiceScore, Summary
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
    max_tokens: int | None = None
    no_arrays: bool = False

    def __post_init__(self) -> None:
        parse_request({"items": [{"continuation": "any"}], **self.call_fields()})

    def blank(self, layout: Layout) -> Any:
        """Return a result of the kind that these options give, with the arrays that they add."""
        fields = self.call_fields()
        asked = {k: x for k, x in ARRAYS.items() if x.option is None or fields[x.option]}
        if layout.has_choices or self.no_arrays:
            for option in filter(None, (x.option for x in asked.values())):
                flag = option.removeprefix("return_").replace("_", "-")
                raise ValueError(f"--{flag} gives an array, and --no-arrays and choices give none")
            one = {"sum_logprob": 0.0, "logprobs": [0], "is_greedy": False, "weight_version": None}
            return ChoiceScore.of({"choices": [one]}) if layout.has_choices else Summary.of(one)
        arrays: Any = {name: np.zeros([1] * x.ndim, x.dtype) for name, x in asked.items()}
        return Score(sum_logprob=0, is_greedy=False, weight_version=None, **arrays)

    def call_fields(self) -> dict[str, Any]:
        """Return the fields of each call, in which `entropy` is `return_entropy`, and so on."""
        own = {k: v for k, v in vars(self).items() if k not in ("stride", "window", "no_arrays")}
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
    send, fields = _sender(client, scoring)

    async def score_call(call: list[Row]) -> list[Row]:
        good = [row for row in call if row.error is None]
        if items := [item for row in good for item in row.items.values()]:
            results = iter(await send(items, fields))
            for row in good:
                _fill(row, {name: next(results) for name in row.items}, scoring)
            if client.same_model:
                await witness.check(good, client, send, fields)
        return call

    width = batching.width(fields)
    calls = batching.split(rows, lambda row: _row_size(row, width), width)
    return pipeline.in_order(client.backend.run, score_call, calls, concurrency, background)


def check_kept(rows: list[Row], client: Client, scoring: Scoring) -> None:
    """Raise RuntimeError unless the rows get the results that they have."""
    if rows:
        client.backend.run(Witness(rows).check([], client, *_sender(client, scoring)))


def _sender(client: Client, scoring: Scoring) -> tuple[Send, Fields]:
    """Return what scores items, and its fields. Each choice is an item of its own."""
    windows = client.backend.run(client.windows(scoring.stride, scoring.window))
    plain = partial(windows.score, client.send_all) if windows else client.send

    async def send(items: list[Fields], fields: Fields) -> list[Fields]:
        if not (items and "choices" in items[0]):
            return await plain(items, fields)
        shared = ({key: x for key, x in item.items() if key != "choices"} for item in items)
        pairs = zip(shared, items, strict=True)
        each = [own | {"continuation": text} for own, item in pairs for text in item["choices"]]
        results = iter(await (plain if windows else client.send_all)(each, fields))
        return [_joined([next(results) for _ in item["choices"]]) for item in items]

    return send, scoring.call_fields() | {"on_error": "skip"}


def _joined(choices: list[Fields]) -> Fields:
    for number, failed in ((n, x["error"]) for n, x in enumerate(choices, 1) if "error" in x):
        code = Code.INVALID if failed["code"] == Code.EMPTY else failed["code"]
        return {"error": {"code": code, "message": f"choice {number}: {failed['message']}"}}
    logprobs = np.concatenate([choice["logprobs"] for choice in choices])
    return {
        "choices": choices,
        "logprobs": logprobs,
        "weight_version": choices[0]["weight_version"],
    }


def _result(found: Fields, scoring: Scoring) -> Any:
    if "choices" in found:
        return ChoiceScore.of(found)
    return Summary.of(found) if scoring.no_arrays else Score(**found)


def _fill(row: Row, results: dict[str, Fields], scoring: Scoring) -> None:
    """Give a row its results, or the error of its first bad item. An empty item spares the rest."""
    row.results = {name: _result(x, scoring) for name, x in results.items() if "error" not in x}
    for name in (name for name in results if name not in row.results):
        error = results[name]["error"]
        row.error = f"{name}: {error['message']}" if len(results) > 1 else error["message"]
        row.error_code = error["code"]
        if scoring.stride is None and row.error_code == Code.TOO_LONG:
            row.error += "; --stride scores long items"
        if row.error_code != Code.EMPTY:
            row.results = {}
            return


def _row_size(row: Row, width: int) -> int:
    """Columns that are only carried along count too, up to about 2 MB in a call."""
    tokens = sum(size(item) * len(item.get("choices", "1")) for item in row.items.values())
    try:
        return max(tokens, size(row.fields) // max(2, width // 4))
    except RecursionError:
        return tokens
