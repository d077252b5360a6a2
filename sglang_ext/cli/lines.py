"""The input of `sglang-ext score`: JSON Lines of items, or plain text with an item on each line."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from sglang_ext.protocol import Item

_IS_JSON = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}


class Line(NamedTuple):
    number: int
    fields: dict[str, Any]  # the user's own, which the output repeats
    item: dict[str, Any]


def read(lines: Iterable[str], name: str) -> Iterator[Line]:
    """Blank lines are skipped. The name's suffix decides the format, else the first line."""
    is_json = _IS_JSON.get(Path(name).suffix.lower())
    for number, line in enumerate(lines, 1):
        text = line.removesuffix("\n")
        if not text.strip():
            continue
        if is_json is None:
            is_json = text.lstrip().startswith("{")
        try:
            fields = orjson.loads(text) if is_json else {"text": text}
            yield Line(number, fields, _item(fields))
        except orjson.JSONDecodeError as error:
            raise ValueError(
                f"line {number}: not JSON, at column {error.colno}: {error.msg}"
            ) from None
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None


def _item(fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict) or not fields.keys() & {"text", "continuation"}:
        raise ValueError('expected an object with "continuation" or "text"')
    earlier = fields.get("score")
    if earlier is not None and not (isinstance(earlier, dict) and "sum_logprob" in earlier):
        raise ValueError('the result would replace this line\'s own "score": rename that field')
    item = {name: fields[name] for name in Item.model_fields if name in fields}
    return {"continuation": fields.get("text")} | item
