"""`--resume`: match an earlier run's output with the start of the input."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from sglang_ext.cli.lines import Line, to_line
from sglang_ext.client import Score


def matched(
    rows: Iterable[Any], lines: Iterator[Line], field: str | None, options: dict[str, Any]
) -> Iterator[Score]:
    """The result in each row. It takes one of `lines` for each, and leaves the rest."""
    for number, row in enumerate(rows, 1):
        name = f"--resume: item {number} of the output"
        (done, result), line = restore(name, row, field), next(lines, None)
        if line is None:
            raise ValueError(f"{name} lies beyond the end of the input")
        if _without_nulls(done.item) != _without_nulls(line.item):
            raise ValueError(f"{name} is not {line.name} of the input")
        for flag, same in {
            "--top-k": _width(result.top_ids) == options["top_k"],
            "--entropy": (result.entropy is not None) == options["return_entropy"],
            "--ranks": (result.ranks is not None) == options["return_ranks"],
            "--candidate-ids": "candidate_ids" in line.item
            or _width(result.candidate_logprobs) == len(options["candidate_ids"] or ()),
        }.items():
            if not same:
                raise ValueError(f"{name} was scored with another {flag}")
        yield result


def restore(name: str, row: Any, field: str | None) -> tuple[Line, Score]:
    line = to_line(name, row, field)
    try:
        fields: dict[str, Any] = {"weight_version": None}
        fields |= {k: np.array(v) if isinstance(v, list) else v for k, v in row["score"].items()}
        return line, Score(**fields)
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f"{name} has no result") from None


def _width(array: np.ndarray | None) -> int:
    return 0 if array is None else array.shape[-1]


def _without_nulls(value: Any) -> Any:
    """Parquet gives every chat message the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
