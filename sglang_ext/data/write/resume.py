"""Resuming: an earlier run's record is held against the options, and its rows against the input."""

import dataclasses
import json
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from sglang_ext.api.errors import Code
from sglang_ext.api.results import ARRAYS
from sglang_ext.data.read import Input
from sglang_ext.data.results import token_count
from sglang_ext.data.rows import Fields, Row
from sglang_ext.data.write import jsonl
from sglang_ext.data.write.writer import FileWriter, Record

# It rises with each change to a row's tokens or contexts. A record of 0.1.0 has none.
RULES = 2
_MOST_KINDS = 1024
# What holds for a record that was written before these flags existed.
_LATER_OPTIONS = dict.fromkeys(["--template", "--choices", "--choices-field", "--max-tokens"]) | {
    "--chat": False, "--no-arrays": False,
}  # fmt: skip


def as_flags(*options: Any) -> dict[str, Any]:
    """Return dataclasses of options as a record holds them: as JSON, by the name of their flag."""
    fields = (field for each in options for field in dataclasses.asdict(each).items())
    return json.loads(json.dumps({_flag(name): value for name, value in fields}))


def new_record(run: Record) -> Record:
    return {"format": 1, "version": version("sglang-ext"), **run, "rules": RULES}


def check_options(record: Record | None, options: dict[str, Any]) -> None:
    stored = record["options"] if record else {}
    for flag, earlier in (_LATER_OPTIONS | stored).items() if stored else ():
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
    row.error = None if all(map(stored.get, row.items)) else stored.get(error_field)
    for name, item in row.items.items():
        if stored.get(name) is None:
            scored = item.get("continuation", "a")  # a lone BOS, for one, has nothing to score
            if not row.error and isinstance(scored, str) and scored.strip()[:1] not in "<[":
                raise KeyError(name)
            row.error, row.error_code = row.error or "is empty", None if row.error else Code.EMPTY
            continue
        fields = {k: np.array(v) if isinstance(v, list) else v for k, v in stored[name].items()}
        if "logprobs" in fields:
            if fields.get("sum_logprob") is None:  # as version 0.1.0 stored a NaN
                row.error, row.results = "its logprobs are not finite", {}
                return
            fields.setdefault("weight_version", None)
        row.results[name] = result_type(**fields)


def sample(rows: Iterable[Row], record: Record | None) -> list[Row]:
    """Return the kept rows to score again: the last, and under other rules one of each kind."""
    record, kinds = record or {}, dict[Hashable, Row]()
    is_exact = (record.get("model") or {}).get("dtype") == "float32"
    last = deque[Row](maxlen=1 if is_exact else 8)
    for row in (row for row in rows if row.results):
        last.append(row)
        if record.get("rules") != RULES and len(kinds) < _MOST_KINDS:
            kinds[_kind(row)] = row
    return list(dict.fromkeys([*kinds.values(), *last]))


def _kind(row: Row) -> Hashable:
    """Return all that the rules for a row's tokens and contexts depend on."""

    def form(value: Any) -> Hashable:
        if isinstance(value, dict):
            return frozenset(
                (k, v if k in ("role", "weight") else form(v)) for k, v in value.items()
            )
        if isinstance(value, list):
            return frozenset(map(form, value if value and type(value[0]) is dict else value[:1]))
        if isinstance(value, str):  # a mark such as BOS, or a photo's EXIF block in base64
            return bool(value), value[:1] in "<[", "RXhpZg" in value[:99]
        return value if isinstance(value, int) else value is None

    lengths = tuple(token_count(result).bit_length() for result in row.results.values())
    return tuple(row.columns), lengths, form(row.items)


def earlier_records(source: Input, run: Record) -> list[Record]:
    """Return the records of the input's own results, less those that this run replaces."""
    found: list[Record] = []
    for file in source.files:
        if file.format == "parquet":
            from sglang_ext.data.write import parquet

            record = parquet.record_in(parquet.schema_of(file))
        else:
            beside = jsonl.record_path(Path(file.path).resolve())
            record = json.loads(beside.read_bytes()) if beside.is_file() else None
        for each in [*record.pop("earlier", ()), record] if record else ():
            if each not in found and _names(each) != _names(run):
                found.append(each)
    return found


def _names(record: Record) -> list[Any]:
    return [record["options"].get(flag) for flag in ("--score-field", "--field")]


def _other_option(result: Any, item: Fields, asked: Fields) -> str | None:
    """Return a field of the call that the stored arrays contradict. This needs no record."""
    for name, (_, _, option) in ARRAYS.items():
        if option in asked and option not in item:
            array, wanted = getattr(result, name, None), asked[option] or 0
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
