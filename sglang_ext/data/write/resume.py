"""Resuming: an earlier run's record is held against the options, and its rows against the input."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from sglang_ext.api.results import ARRAYS
from sglang_ext.data.rows import Fields, Row
from sglang_ext.data.write.writer import FileWriter, Record


def as_flags(*options: Any) -> dict[str, Any]:
    """Return dataclasses of options as a record holds them: as JSON, by the name of their flag."""
    fields = (field for each in options for field in dataclasses.asdict(each).items())
    return json.loads(json.dumps({_flag(name): value for name, value in fields}))


def check_options(record: Record | None, options: dict[str, Any]) -> None:
    for flag, earlier in record["options"].items() if record else ():
        if (now := options.get(flag, earlier)) != earlier:
            raise ValueError(
                f"--resume: the output was scored with another {flag}: {earlier}, and not {now}"
            )


def kept(
    output: FileWriter, rows: Iterator[Row], result_type: type, error_field: str, asked: Fields
) -> Iterator[Row]:
    """Yield a row of the input, with its stored results, for each row of the output."""
    for number, stored in enumerate(output.stored_rows(), 1):
        name = f"--resume: item {number} of the output"
        if (row := next(rows, None)) is None:
            raise ValueError(f"{name} lies beyond the end of the input")
        if row.ends_run:
            raise row.failure
        stored, given = stored if isinstance(stored, dict) else {}, output.as_stored(row)
        for key in dict.fromkeys([*given, *stored]):
            is_ours = key not in given and (key in row.items or key == error_field)
            if not is_ours and not _same(stored.get(key), given.get(key)):
                raise ValueError(f'{name} is not {row.name} of the input: "{key}" differs')
        try:
            restore(row, stored, result_type, error_field)
        except (KeyError, AttributeError, TypeError):
            raise ValueError(f"{name} has no result under {', '.join(row.items)}") from None
        for key, result in row.results.items():
            if option := _other_option(result, row.items[key], asked):
                raise ValueError(f"{name} was scored with another {_flag(option)}")
        yield row


def restore(row: Row, stored: Fields, result_type: type, error_field: str) -> None:
    """Give a row the results, or the error, that the output holds for it."""
    row.error = None if any(map(stored.get, row.items)) else stored.get(error_field)
    for name in () if row.error else row.items:
        fields = {k: np.array(v) if isinstance(v, list) else v for k, v in stored[name].items()}
        if "logprobs" in fields:
            if fields.get("sum_logprob") is None:  # as version 0.1.0 stored a NaN
                row.error, row.results = "its logprobs are not finite", {}
                return
            fields.setdefault("weight_version", None)
        row.results[name] = result_type(**fields)


def _other_option(result: Any, item: Fields, asked: Fields) -> str | None:
    """Return a field of the call that the stored arrays contradict. This needs no record."""
    for name, (_, _, option) in ARRAYS.items():
        if option in asked and option not in item:
            array, wanted = getattr(result, name), asked[option] or 0
            found = 0 if array is None else wanted is True or array.shape[-1]
            if found != (len(wanted) if isinstance(wanted, list) else wanted):
                return option
    return None


def _flag(name: str) -> str:
    return "--" + name.removeprefix("return_").replace("_", "-")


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
