"""CSV and TSV. The header is the row that names a column to score, and it shows the delimiter."""

import csv
import itertools
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from sglang_ext.data.rows import Row

LONGEST_ROW = 1 << 24
_HEADER_LINES = 64  # how far down a header may stand
# The first stands for a table of one column, in whose cells the others are ordinary characters.
_DELIMITERS = "\x1f,;\t|"
_HINT = "see --delimiter, --skip-lines and --no-quotes"


def rows(
    lines: Iterator[str], scored: Collection[str], delimiter: str | None, quotes: bool
) -> Iterator[Row]:
    """Yield each row that is not blank, numbered from the header on. Every cell is text."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    reader: Any = partial(csv.reader, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    start, number = list(itertools.islice(lines, _HEADER_LINES)), 0
    try:
        tables = {each: reader(start, delimiter=each) for each in delimiter or _DELIMITERS}
        headers = {each: _header(table, scored) for each, table in tables.items()}
        delimiter = max(
            headers, key=lambda each: (_scores(headers[each], scored), len(headers[each]))
        )
        names = _checked(headers[delimiter], scored)
        below = itertools.chain(start[tables[delimiter].line_num :], lines)
        for number, cells in enumerate(
            filter(None, reader(below, delimiter=delimiter, strict=True)), 1
        ):
            if not any(map(str.strip, cells)):
                continue
            if len(cells) != len(names):
                cause = f"has {len(cells)} cells, and the header has {len(names)}"
                raise ValueError(f"row {number}: {cause}; {_HINT}")
            yield Row(f"row {number}", _fields(names, cells))
    except csv.Error as error:
        cause = f"a quote is unclosed, or text follows a quoted cell ({error})"
        raise ValueError(f"row {number + 1}: {cause}; {_HINT}") from None


def _header(table: Iterator[list[str]], scored: Collection[str]) -> list[str]:
    """Return the header, or else the likeliest row. Only a title, with fewer cells, is above it."""
    widest: list[str] = []
    for cells in table:
        names = [cell.strip() for cell in cells]
        if _scores(names, scored) and (_filled(widest) <= 1 or _filled(widest) < _filled(names)):
            return names
        widest = max(widest, names, key=_filled)
    return widest


def _checked(names: list[str], scored: Collection[str]) -> list[str]:
    if any(names) and not _scores(names, scored):
        raise ValueError(
            f"no header names a column to score ({', '.join(scored)}); --field can name one of: "
            f"{', '.join(filter(None, names))[:200]}. If those are not the columns, {_HINT}"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f'the header names "{twice[0]}" twice')
    return names


def _fields(names: list[str], cells: list[str]) -> dict[str, str]:
    """Spreadsheets pad a table with unnamed, empty columns at its right."""
    count = len(cells)
    while not (names[count - 1] or cells[count - 1].strip()):
        count -= 1
    return {names[n] or f"column {n + 1}": cells[n] for n in range(count)}


def _scores(names: list[str], scored: Collection[str]) -> bool:
    return any(name in scored for name in names)


def _filled(names: list[str]) -> int:
    return sum(map(bool, names))
