"""The users' own fields as Arrow columns, each of one type that holds all its values."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sglang_ext.data import arrow_json
from sglang_ext.data.rows import Row

_EXACT_IN_FLOATS = 2**53
_UNFIT = pa.ArrowException, OverflowError, UnicodeError


class Columns:
    def __init__(self) -> None:
        self.schema = pa.schema([])
        # By their place in a row. Arrow would widen the first kind to the second, and then fail.
        self.long_integers: set[tuple[str, ...]] = set()
        self.floats: set[tuple[str, ...]] = set()

    def table(self, rows: Sequence[Row]) -> pa.Table:
        """Return a table with every column so far. An error names the first unfit row."""
        tables = []
        for _, group in itertools.groupby(rows, lambda row: id(row.types)):
            same = list(group)
            try:
                tables.append(self._add(same))
            except ValueError:
                tables += [self._add([row]) for row in same]
        return widened(self.schema, *tables)

    def check(self) -> None:
        for column in self.schema:
            try:
                pq.write_table(widened(pa.schema([column])), pa.BufferOutputStream())
            except pa.ArrowException:
                raise ValueError(
                    f'Parquet cannot store "{column.name}", in which an object is always empty: '
                    "write JSON Lines instead"
                ) from None

    def _add(self, rows: Sequence[Row]) -> pa.Table:
        types, schema = rows[0].types or {}, self.schema
        arrays, long_integers, floats = {}, set(self.long_integers), set(self.floats)
        for name in dict.fromkeys(name for row in rows for name in row.fields):
            try:
                array = arrow_json.array([row.fields.get(name) for row in rows], types.get(name))
                own = pa.schema({name: array.type})
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                for place, leaf in _leaves(array, (name,)):
                    if pa.types.is_floating(leaf.type):
                        floats.add(place)
                    elif pa.types.is_integer(leaf.type) and _is_long(leaf):
                        long_integers.add(place)
                if long_integers & floats:
                    raise OverflowError("it mixes fractions with integers too long for a float")
            except _UNFIT as error:
                raise ValueError(
                    f'{rows[0].name}: "{name}" does not fit one Parquet column ({error}): write '
                    "JSON Lines instead"
                ) from None
            arrays[name] = array
        self.schema, self.long_integers, self.floats = schema, long_integers, floats
        return (
            pa.table(arrays) if arrays else pa.Table.from_struct_array(pa.array([{}] * len(rows)))
        )


def widened(schema: pa.Schema, *tables: pa.Table) -> pa.Table:
    empty = pa.Table.from_batches([], schema)  # `empty_table` fails on JSON within a list
    return pa.concat_tables([empty, *tables], promote_options="permissive")


def _is_long(integers: pa.Array) -> bool:
    ends = pc.min_max(integers).as_py().values()
    return any(abs(end or 0) > _EXACT_IN_FLOATS for end in ends)


def _leaves(array: pa.Array, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    if isinstance(array, pa.StructArray):
        for member, values in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(values, (*place, member.name))
    elif isinstance(array, pa.ListArray | pa.LargeListArray):
        yield from _leaves(array.values, place)
    else:
        yield place, array
