"""The command's inputs and outputs."""

import contextlib
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
from playwright.sync_api import sync_playwright


def save(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def snapshot():
    """Every file below the working folder."""
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextlib.contextmanager
def opened(name):
    """A page in a real browser."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 900, "height": 600})
        page.goto(Path(name).resolve().as_uri())
        yield page
