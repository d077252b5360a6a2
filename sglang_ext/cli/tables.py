"""CSV, TSV and JSON arrays, through DuckDB. It reads a temporary copy in UTF-8."""

import itertools
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_LONGEST_ROW, _TITLE_ROWS = 1 << 24, 20
_HINT = "see --delimiter, --skip-lines and --no-quotes"


class Options(NamedTuple):
    scored: Collection[str] = ()  # the header is the row that names one of these columns
    delimiter: str | None = None
    skip_lines: int | None = None
    quotes: bool = True


Cells = tuple[str | None, ...]


def json_array(chunks: Iterable[str]) -> Iterator[str]:
    """The text of each member."""
    query = "FROM read_json_objects(?, format = 'array', maximum_object_size = ?)"
    with _copied(chunks) as (database, path):
        try:
            yield from (member for (member,) in _fetch(database, query, [path, _LONGEST_ROW]))
        except ValueError as error:
            raise ValueError(f"not a JSON array: {error}".replace(path, "the input")) from None


def delimited(
    chunks: Iterable[str], options: Options, tabs: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with its number below the header. Every cell is text."""
    with _copied(chunks) as (database, path):
        try:
            header, rows = _open(database, path, options, tabs)
            for number, cells in enumerate(rows, 1):
                if filled := _filled(cells):
                    last = max(filled)
                    header += [f"column {n + 1}" for n in range(len(header), last + 1)]
                    pairs = enumerate(zip(header, cells, strict=False))
                    named = ((name or f"column {n + 1}", cell) for n, (name, cell) in pairs)
                    yield number, {name: cell or "" for name, cell in named}
        except ValueError as error:
            raise ValueError(f"{error}; {_HINT}".replace(path, "the input")) from None


def _open(
    database: Any, path: str, options: Options, tabs: bool
) -> tuple[list[str], Iterator[Cells]]:
    """The header, and the rows below it.

    DuckDB's strict guess at the dialect passes over a title, but also over all that lies above a
    bad row. Then the header is missing, and its lenient guess leads to the bad row's error.
    """
    quote = '"' if options.quotes else ""
    fixed = {
        "header": False, "all_varchar": True, "quote": quote, "escape": quote, "comment": "",
        "max_line_size": _LONGEST_ROW, "buffer_size": _LONGEST_ROW,
        "delim": options.delimiter or ("\t" if tabs else None), "skip": options.skip_lines,
    }  # fmt: skip

    def call(function: str, selected: str, **more: Any) -> Iterator[Any]:
        given = {name: value for name, value in (fixed | more).items() if value is not None}
        arguments = "".join(f", {name} = ?" for name in given)
        query = f"SELECT {selected} FROM {function}(?{arguments})"
        return _fetch(database, query, [path, *given.values()])

    problem = ""
    for lenient in False, True:
        try:
            [(delimiter, skip, found)] = call(
                "sniff_csv", "Delimiter, SkipRows, Columns", ignore_errors=lenient
            )
            types = {column["name"]: "VARCHAR" for column in found}
            rows = call(
                "read_csv", "*", auto_detect=False, delim=delimiter, skip=skip, columns=types
            )
            return _header(rows, options.scored), rows
        except ValueError as error:
            problem = str(error)
    raise ValueError(problem)


def _header(rows: Iterator[Cells], scored: Collection[str]) -> list[str]:
    """Spreadsheets pad a title with empty cells, so it may come as a row."""
    seen = []
    for cells in itertools.islice(filter(_filled, rows), _TITLE_ROWS):
        seen.append(names := [(cell or "").strip() for cell in cells[: max(_filled(cells)) + 1]])
        if set(names) & set(scored):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f'the header names "{twice[0]}" twice')
            return names
        if len(_filled(cells)) > 1:
            break
    if not seen:
        return []
    found = ", ".join(seen[-1] if len(seen[-1]) > 1 else seen[0])[:200]
    raise ValueError(
        f"no header names a column to score ({', '.join(scored)}); --field can name one of: "
        f"{found}. If those are not the columns, a quote may be unclosed"
    )


def _filled(cells: Cells) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell and not cell.isspace()]


def _fetch(database: Any, query: str, parameters: list[Any]) -> Iterator[Any]:
    import duckdb

    try:
        result = database.execute(query, parameters)
        while rows := result.fetchmany(256):
            yield from rows
    except duckdb.Error as error:
        raise ValueError(_cause(str(error))) from None


def _cause(message: str) -> str:
    """DuckDB's words, without its advice on options of its own."""
    if "when sniffing" in message:
        return "not a table: its rows differ in their cells or line ends, or a quote is unclosed"
    lines = message.partition("Possible")[0].rpartition("Invalid Input Error: ")[2].splitlines()
    return ". ".join(line[:200].rstrip(". ") for line in lines[:4] if line.strip())


@contextmanager
def _copied(chunks: Iterable[str]) -> Iterator[tuple[Any, str]]:
    import duckdb

    settings = {
        "threads": 1, "enable_external_file_cache": False, "autoinstall_known_extensions": False,
    }  # fmt: skip
    with (
        tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy,
        duckdb.connect(config=settings | {"temp_directory": ""}) as database,
    ):
        copy.writelines(chunks)
        copy.flush()
        database.execute("SET enable_progress_bar = false")
        yield database, copy.name
