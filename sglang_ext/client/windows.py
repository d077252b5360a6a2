"""An item that is longer than the window, scored as several that fit."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sglang_ext.api import wire
from sglang_ext.api.errors import Code, ItemError
from sglang_ext.api.limits import size
from sglang_ext.api.results import ARRAYS

Json = dict[str, Any]
Send = Callable[[list[Json], Json], Awaitable[list[Json]]]  # items and fields, to results

_PARTS, _SEQUENCE = ("context", "continuation", "messages"), ("input_ids", "positions")
_USUAL_TOKEN_BYTES = 4
# How often an item is scored before we give up on weights that keep changing.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Windows:
    length: int
    stride: int
    bos: list[int]  # what the tokenizer puts before a text

    def __post_init__(self) -> None:
        if not isinstance(self.stride, int) or not 1 <= self.stride <= self.length:
            raise ValueError(
                f"stride must be at least 1, and must not exceed the window, {self.length}"
            )

    async def score(self, send: Send, items: list[Json], fields: Json) -> list[Json]:
        """Return each item's result or error. An item that looks short is first tried whole."""
        wants_ids = fields.get("return_input_ids")
        fields = fields | {"on_error": "skip", "return_input_ids": True}

        async def ask(indices: list[int], **more: bool) -> dict[int, Json]:
            found = await send([items[index] for index in indices], fields | more)
            return dict(zip(indices, found, strict=True))

        results = await ask([index for index, item in enumerate(items) if self._looks_short(item)])
        long = [n for n, item in enumerate(items) if self._needs_cutting(item, results.get(n))]
        sequences, cuts = await ask(long, tokenize_only=True), {}
        for index, sequence in sequences.items():
            try:
                cuts[index] = self._cut(items[index], sequence)
            except ItemError as error:
                results[index] = {"error": error.as_result()}
        for _ in range(_ATTEMPTS):
            windows = [window for own in cuts.values() for window in own]
            parts = iter(await send(windows, fields | {"return_input_ids": False}))
            for index, own in cuts.items():
                results[index] = _join([next(parts) for _ in own], sequences[index])
            cuts = {n: own for n, own in cuts.items() if _code(results[n]) == Code.MIXED_WEIGHTS}
        unwanted = () if wants_ids else _SEQUENCE
        return [{k: v for k, v in results[n].items() if k not in unwanted} for n in sorted(results)]

    def _looks_short(self, item: Json) -> bool:
        if not _can_be_cut(item):
            return True
        parts = [item[key] for key in _PARTS if key in item]
        return sum(size(part, _USUAL_TOKEN_BYTES) for part in parts) <= self.length + 1

    def _needs_cutting(self, item: Json, result: Json | None) -> bool:
        if result is None:
            return True
        is_long = len(result.get("input_ids", ())) > self.length + 1
        return (is_long or _code(result) in (Code.TOO_LONG, Code.TOO_LARGE)) and _can_be_cut(item)

    def _cut(self, item: Json, sequence: Json) -> list[Json]:
        """Return the item's windows, given its tokens. An item that fits is its own window."""
        if error := sequence.get("error"):
            raise ItemError(error["message"], error["code"])
        ids, positions = sequence["input_ids"], sequence["positions"]
        if len(ids) <= self.length + 1:
            return [item]
        if item.get("negative_context") is not None:
            raise ItemError("a stride cannot cut an item with a negative_context", Code.TOO_LONG)
        candidates = item.get("candidate_ids")
        candidates = wire.decode(candidates) if isinstance(candidates, dict) else candidates
        if candidates is not None and len(candidates) != len(positions):
            cause = f"has {len(candidates)} lists, for a continuation of {len(positions)} tokens"
            raise ItemError(cause, Code.CANDIDATE_COUNT, "candidate_ids")
        windows, done = [], 0
        # A model that was trained with a BOS needs one in each window, in place of its first token.
        lead = len(self.bos) if ids[: self.length][: len(self.bos)].tolist() == self.bos else 0
        stride = min(self.stride, self.length + 1 - lead)
        for turn in turns(positions):
            for first, start, stop in spans(turn.start, turn.stop, self.length, stride):
                context = np.concatenate([ids[:lead], ids[first + lead : start]])
                windows.append({"context": context, "continuation": ids[start:stop]})
                if candidates is not None:
                    windows[-1]["candidate_ids"] = candidates[done : done + stop - start]
                done += stop - start
        return windows


def spans(context: int, total: int, window: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """Yield (first, start, stop): tokens start to stop are scored, and see those from first on.

    The first span scores all that fits, and each later one `stride` tokens at a full window's end.
    """
    start = context
    while start < total:
        stop = min(total, window + 1 if start <= window else start + stride)
        yield max(0, stop - window - 1), start, stop
        start = stop


def turns(positions: np.ndarray) -> list[range]:
    """Return the scored positions, turn by turn."""
    parts = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [range(part[0], part[-1] + 1) for part in parts]


def _join(parts: list[Json], sequence: Json) -> Json:
    """Return an item's result, from those of its windows."""
    if failed := next(filter(_code, parts), None):
        return failed
    if len({part["weight_version"] for part in parts}) > 1:
        cause = "the model's weights changed between its windows"
        return {"error": ItemError(cause, Code.MIXED_WEIGHTS).as_result()}
    arrays = [name for name in parts[0] if name in ARRAYS]
    return {
        **{name: np.concatenate([part[name] for part in parts]) for name in arrays},
        **{name: sequence[name] for name in _SEQUENCE},
        "sum_logprob": max(sum(part["sum_logprob"] for part in parts), wire.LOWEST),
        "is_greedy": all(part["is_greedy"] for part in parts),
        "weight_version": parts[0]["weight_version"],
    }


def _code(result: Json) -> str | None:
    return result["error"]["code"] if "error" in result else None


def _can_be_cut(item: object) -> bool:
    """An item with images cannot, since only the model's own pass tells their tokens."""
    if not isinstance(item, Mapping) or item.get("image_data"):
        return False
    lists = (part for part in map(item.get, _PARTS) if isinstance(part, list) and part)
    messages = (message for part in lists if isinstance(part[0], dict) for message in part)
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return not any(isinstance(part, dict) and "image_url" in part for part in parts)
