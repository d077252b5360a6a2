"""`--resume`: match an earlier run's output with the start of the input."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from sglang_ext.cli.lines import Line
from sglang_ext.client import Score


def matched(
    writer: Any, lines: Iterator[Line], args: argparse.Namespace, error_field: str
) -> Iterator[Line]:
    """A line for each row of the output, with its results. The rest of `lines` is left."""
    for number, row in enumerate(writer.earlier(), 1):
        name = f"--resume: item {number} of the output"
        if (line := next(lines, None)) is None:
            raise ValueError(f"{name} lies beyond the end of the input")
        if line.ends_run:
            raise line.failure
        row, given = row if isinstance(row, dict) else {}, writer.as_stored(line)
        for key in dict.fromkeys([*given, *row]):
            is_ours = key not in given and (key in line.items or key == error_field)
            if not is_ours and not _same(row.get(key), given.get(key)):
                raise ValueError(f'{name} is not {line.name} of the input: "{key}" differs')
        restore(line, row, error_field, name)
        for key, result in line.results.items():
            _check_arrays(result, line.items[key], args, name)
        yield line


def restore(line: Line, row: dict[str, Any], error_field: str, name: str = "a row") -> Line:
    """Give a line what a row of the output holds for it."""
    line.error = None if any(map(row.get, line.items)) else row.get(error_field)
    try:
        for key in () if line.error else line.items:
            fields: dict[str, Any] = {"weight_version": None}
            fields |= {k: np.array(v) if isinstance(v, list) else v for k, v in row[key].items()}
            line.results[key] = Score(**fields)
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f"{name} has no result under {', '.join(line.items)}") from None
    return line


def _check_arrays(result: Score, item: dict[str, Any], args: argparse.Namespace, name: str) -> None:
    """An output with no record still shows these."""
    for flag, same in {
        "--top-k": _width(result.top_ids) == args.top_k,
        "--entropy": (result.entropy is not None) == args.entropy,
        "--ranks": (result.ranks is not None) == args.ranks,
        "--input-ids": (result.input_ids is not None) == args.input_ids,
        "--hidden-states": (result.hidden_states is not None) == args.hidden_states,
        "--candidate-ids": "candidate_ids" in item
        or _width(result.candidate_logprobs) == len(args.candidate_ids or ()),
    }.items():
        if not same:
            raise ValueError(f"{name} was scored with another {flag}")


def _width(array: np.ndarray | None) -> int:
    return 0 if array is None else array.shape[-1]


def _same(stored: Any, given: Any) -> bool:
    """Parquet gives every object the keys that any has, and widens integers among floats."""
    if stored == given:
        return True
    if isinstance(stored, dict) and isinstance(given, dict):
        return all(_same(stored.get(key), given.get(key)) for key in stored.keys() | given.keys())
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(_same, stored, given))
    if isinstance(stored, float) and isinstance(given, int | float):
        return stored == float(given) or (stored != stored and given != given)
    return False
