"""What the commands that read a data set do before any model loads."""

import argparse
import os
from contextlib import ExitStack
from typing import Any

from sglang_ext.api import calls
from sglang_ext.cli import jsonl, sources
from sglang_ext.cli.lines import Input


def file_writer(args: argparse.Namespace, error_field: str, stack: ExitStack) -> Any:
    """For `--output`."""
    if sources.FORMATS.get(suffix := sources.suffix(args.output)) != "parquet":
        return jsonl.Writer(args.output, args.resume, error_field, stack)
    if not args.output.lower().endswith(suffix):
        raise ValueError("--output: Parquet is compressed already, and takes no further suffix")
    from sglang_ext.cli import parquet

    return parquet.Writer(args.output, args.resume, error_field if args.skip_errors else None)


def survey(source: Input, writer: Any, skips_errors: bool) -> int | None:
    """Read all that can be read twice, so that a bad row shows early. Gives the count of rows."""
    files = [each for each in source.sources if not each.is_pipe]
    columns, count = getattr(writer, "columns", None), 0
    for lines in calls.split(source.read(files), lambda line: calls.size(line.fields)):
        for line in lines:
            if line.ends_run or (line.error and not skips_errors):
                raise line.failure
        if columns:
            columns.table(lines)
        count += len(lines)
    if columns:
        columns.check()
    return count if len(files) == len(source.sources) else None


def title_of(source: Input) -> str:
    names = [os.path.basename(each.name) for each in source.sources]
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
