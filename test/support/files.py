"""The command's inputs and outputs."""

import json
from pathlib import Path

import pyarrow.parquet as pq


def save(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def snapshot():
    """Every file below the working folder."""
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
