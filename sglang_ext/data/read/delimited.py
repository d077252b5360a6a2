"""CSV and TSV. The header is the row that names a column to score, and it shows the delimiter."""

import csv
import itertools
import sys
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from sglang_ext.data.rows import Row

LONGEST_ROW = 1 << 26
_HEADER_LINES, _TITLE_LINES = 64, 3
# The first stands for a table of one column, in whose cells the others are ordinary characters.
_DELIMITERS = "\x1f,;\t|"
_HINT = "see --delimiter, --skip-lines and --no-quotes"


def rows(
    lines: Iterator[str], scored: Collection[str], delimiter: str | None, quotes: bool | None
) -> Iterator[Row]:
    """Yield each row that is not blank, numbered from the header on. Every cell is text.

    `quotes` of None reads quotes, but refuses a pair of them that seems to swallow rows.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader: Any = partial(csv.reader, quoting=quoting)
    scored = [name.casefold() for name in scored]
    start, number = list(itertools.islice(lines, _HEADER_LINES)), 0
    try:
        tables = {each: reader(start, delimiter=each) for each in delimiter or _DELIMITERS}
        headers = {each: _header(table, scored) for each, table in tables.items()}
        delimiter = max(headers, key=lambda x: (_scores(headers[x], scored), len(headers[x])))
        names, above = _checked(headers[delimiter], scored), tables[delimiter].line_num
        if above > 1 and start[0].strip(f"{delimiter} \r\n"):
            print(f"Skipping the title {start[0].strip()[:60]!r}", file=sys.stderr)
        below, read = itertools.tee(itertools.chain(start[above:], lines))
        table, done = reader(below, delimiter=delimiter, strict=True), 0
        for cells in table:
            own, done = list(itertools.islice(read, table.line_num - done)), table.line_num
            number += bool(cells)
            if not any(map(str.strip, cells)):
                continue
            if cause := _fault(cells, names, own if quotes is None else [], delimiter):
                raise ValueError(f"row {number} (line {above + done - len(own) + 1}): {cause}")
            yield Row(f"row {number}", _fields(names, cells))
    except csv.Error as error:
        cause = f"a quote is unclosed, or text follows a quoted cell ({error})"
        raise ValueError(f"row {number + 1}: {cause}; {_HINT}") from None


def _header(table: Iterator[list[str]], scored: Collection[str]) -> list[str]:
    """Return the header, or else the likeliest row. Only a title may stand above it."""
    above: list[list[str]] = []
    for cells in table:
        names = [cell.strip() for cell in cells]
        if _scores(names, scored) and _is_title(list(map(_filled, above)), _filled(names)):
            return names
        above.append(names)
    return next((names for names in above if _filled(names) > 1), above[0] if above else [])


def _is_title(widths: list[int], header: int) -> bool:
    """A title has a few lines with fewer cells than the header, or one line and then a gap."""
    *others, widest = lines = sorted(filter(None, widths)) or [0]
    if header == 1:
        return not widest or (lines == [1] and widths[-1] == 0)
    return len(lines) <= _TITLE_LINES and widest < header and max(others, default=1) == 1


def _checked(names: list[str], scored: Collection[str]) -> list[str]:
    if any(names) and not _scores(names, scored):
        raise ValueError(
            f"no header names a column to score ({', '.join(scored)}); --field can name one of: "
            f"{', '.join(filter(None, names))[:200]}. If those are not the columns, {_HINT}"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f'the header names "{twice[0]}" twice')
    return names


def _fault(cells: list[str], names: list[str], lines: list[str], delimiter: str) -> str | None:
    """Return why the cells, which were read from these lines, are not one row of the table."""
    if len(cells) != len(names):
        return f"has {len(cells)} cells, and the header has {len(names)}; {_HINT}"
    if len(names) > 1 and cells[-1].strip() == names[-1] and cells[1:-1] == names[1:-1]:
        is_header = cells[0].lstrip("\ufeff").strip() == names[0]
        return "repeats the header: give each table as a file of its own" if is_header else None
    split = [line.split(delimiter) for line in lines if line.strip()] if lines[1:] else []
    if split[1:] and all(len(each) == len(names) and each[0].strip() for each in split):
        # Lines of prose may well have a comma each, but then they are not numbered.
        numbers = [int(each[0]) for each in split if each[0].isdecimal() and len(each[0]) < 20]
        if delimiter == "\t" or (len(numbers) == len(split) and numbers == sorted(numbers)):
            return (
                f"a quoted cell holds {len(split) - 1} more lines that look like rows: give "
                "--no-quotes if they are rows, or --quotes if they are not"
            )
    return None


def _fields(names: list[str], cells: list[str]) -> dict[str, str]:
    """Spreadsheets pad a table with unnamed, empty columns at its right."""
    count = len(cells)
    while not (names[count - 1] or cells[count - 1].strip()):
        count -= 1
    return {names[n] or f"column {n + 1}": cells[n] for n in range(count)}


def _scores(names: list[str], scored: Collection[str]) -> bool:
    return any(name.casefold() in scored for name in names)


def _filled(names: list[str]) -> int:
    return sum(map(bool, names))
