"""A row's context, written by a Jinja template over its columns."""

import os
import re
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, sandbox

from sglang_ext.data.read import decoding
from sglang_ext.data.rows import Fields

_FILE_NAME = re.compile(r"[^\s{]+\.(jinja2?|j2|tm?pl|txt|md)", re.I)


def _written(value: Any) -> Any:
    if value is None or value != value:
        raise ValueError("would write a null: test for it with {% if %}")
    return value


_JINJA = sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_written)


def source_of(given: str) -> str:
    """Return the template that is given as text, or as the name of a file."""
    if os.path.isfile(given):
        given = _read(given)
    elif _FILE_NAME.fullmatch(given):
        raise ValueError(f"--template: no file is named {given}")
    try:
        _compiled(given)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"--template: line {error.lineno}: {error.message}") from None
    return given


def _read(path: str) -> str:
    """Editors add blank lines at a file's end, and there they would change every score."""
    with open(path, "rb") as file:
        try:
            text = "".join(decoding.pieces(file, "utf-8"))
        except ValueError:
            raise ValueError(f"--template: save {path} as UTF-8") from None
    if not (body := text.rstrip()):
        raise ValueError(f'--template: {path} is empty; for no context, give --template ""')
    return body + re.split(r"[\r\n]", text[len(body) :])[0]


@lru_cache(maxsize=16)
def columns_in(source: str) -> list[str]:
    """Return the names that the template reads, and its quoted texts, as in `row["a b"]`."""
    tree = _JINJA.parse(source)
    quoted = (node.value for node in tree.find_all(jinja2.nodes.Const) if type(node.value) is str)
    return sorted({*meta.find_undeclared_variables(tree), *quoted})


def render(source: str, row: Fields) -> str:
    try:
        return _compiled(source).render({"row": row} | row)
    except jinja2.UndefinedError as error:
        raise ValueError(f"--template: {error}; the columns are: {', '.join(row)}") from None
    except Exception as error:  # a template can fail as any Python expression can
        raise ValueError(f"--template: {error}") from None


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    return _JINJA.from_string(source)
