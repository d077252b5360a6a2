"""`Row`: one row of a data set, on its way from a file through the model to the output."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]


class JsonObject(dict[str, Any]):
    """An object that Parquet holds as JSON, so its nulls are its own."""


@dataclass(eq=False, slots=True)
class Row:
    name: str  # "line 3", or "a.csv, row 3"
    fields: Fields  # the user's own, which the output repeats
    error: str | None = None  # why it cannot be scored
    error_code: str | None = None  # if the server refused it
    ends_run: bool = False  # its error cannot be skipped
    file: int = 0  # its place among the files of its `Input`
    types: dict[str, Any] | None = None  # of Parquet's columns
    columns: Sequence[str] = ()  # that its items came from: any context, then the scored
    items: dict[str, Fields] = field(default_factory=dict)  # by the name of their result
    results: dict[str, Any] = field(default_factory=dict)  # dataclasses, such as `Score`

    @property
    def failure(self) -> ValueError:
        return ValueError(f"{self.name}: {self.error}" if self.name else self.error)


@functools.cache
def stored_fields(result_type: Any) -> dict[str, Any]:
    """Return the name and the type of each field that an output holds of such a result."""
    return {x.name: x.type for x in dataclasses.fields(result_type) if x.metadata.get("stored", 1)}


def without_nulls(value: Any) -> Any:
    """Parquet has null where a row or a message lacks a field. A null content is a real one."""
    if type(value) is dict:
        kept = (key for key, part in value.items() if part is not None or key == "content")
        return {key: without_nulls(value[key]) for key in kept}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(part) for part in value]
    return value
