"""Arrow's JSON type, in which `datasets` stores values of uneven types, as text."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa

from sglang_ext.data.rows import Fields, JsonObject

_loads = partial(json.loads, object_hook=JsonObject)


def decoded(batch: pa.RecordBatch) -> list[Fields]:
    """Return the batch's rows, with the value in place of each JSON text."""
    rows = batch.to_pylist()
    for column in batch.schema:
        for row in rows if _as_text(column.type) != column.type else ():
            row[column.name] = _changed(row[column.name], column.type, _loads)
    return rows


def array(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """Return an array of this type, from values as `decoded` gives them."""
    if kind is None or _as_text(kind) == kind:
        return pa.array(values, kind)
    dumps = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))
    return pa.array([_changed(value, kind, dumps) for value in values], _as_text(kind)).cast(kind)


@cache
def _as_text(kind: pa.DataType) -> pa.DataType:
    """Return the type with plain text in place of JSON."""
    if isinstance(kind, pa.StructType):
        return pa.struct([member.with_type(_as_text(member.type)) for member in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        member = kind.value_field.with_type(_as_text(kind.value_type))
        return pa.list_(member) if isinstance(kind, pa.ListType) else pa.large_list(member)
    return kind.storage_type if isinstance(kind, pa.JsonType) else kind


def _changed(value: Any, kind: pa.DataType, change: Callable[[Any], Any]) -> Any:
    if value is None or _as_text(kind) == kind:
        return value
    if isinstance(kind, pa.StructType):
        return {each.name: _changed(value[each.name], each.type, change) for each in kind}
    if isinstance(kind, pa.JsonType):
        return change(value)
    return [_changed(part, kind.value_type, change) for part in value]
