"""The peak memory of `sglang-ext score` in each format, and at ten times the rows."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from bench import results
from bench.servers import launched

# Even the smaller file is several times DuckDB's buffers, which a shorter one does not fill.
ROWS, PADDING = 3000, 32000
FLAGS = "--load-format dummy --disable-radix-cache --max-running-requests 128"
# Every input, and each output three times.
FORMATS = {
    "jsonl": "jsonl", "json": "parquet", "csv": "jsonl", "tsv": "parquet", "txt": "jsonl",
    "parquet": "parquet",
}  # fmt: skip


def write(path: Path, count: int) -> None:
    """Each row has two tokens to score, and 32 KB that are only carried along."""
    rows = [{"text": "ab", "note": str(number).rjust(PADDING, "x")} for number in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".json":
            json.dump(rows, file)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".txt":  # a blank line stands in for the note
            file.writelines(f"{row['text']}\n{' ' * PADDING}\n" for row in rows)
        else:
            table = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            table.writerows([rows[0].keys(), *(row.values() for row in rows)])


def small_model(folder: Path) -> str:
    """Only the command is measured, so its server has the least model that reads the rows."""
    tokenizer = transformers.GPT2Tokenizer({"a": 0, "b": 1, "<|endoftext|>": 2}, [])
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(
        vocab_size=3, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=1, architectures=["LlamaForCausalLM"],
    ).save_pretrained(folder)  # fmt: skip
    return str(folder)


def peak_mib(url: str, count: int, reads: str, writes: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write(source := Path(folder, f"in.{reads}"), count)
        command = [sys.executable, "-c", "from sglang_ext.cli import main; main()", "score"]
        command += [str(source), "--url", url, "--output", f"{folder}/out.{writes}"]
        peak = 0
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            with ThreadPoolExecutor() as pool, suppress(psutil.NoSuchProcess):
                messages = pool.submit(run.stderr.read)
                while not messages.done():
                    peak = max(peak, run.memory_info().rss)
                    time.sleep(0.01)
            if f"{count} items, {2 * count} tokens" not in messages.result():
                raise SystemExit(messages.result())
    return round(peak / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=30000)
    results.add_options(parser)
    args = parser.parse_args()
    found = results.Results("files", args.data)
    with (
        tempfile.TemporaryDirectory() as folder,
        launched(small_model(Path(folder)), args.port, FLAGS) as url,
    ):
        for reads, writes in FORMATS.items():
            small, large = (peak_mib(url, count, reads, writes) for count in (ROWS, 10 * ROWS))
            peaks = {f"{ROWS:,} rows": small, f"{10 * ROWS:,} rows": large}
            found.add({"reads": reads, "writes": writes}, {}, peak_mib=peaks)
            found.at_most(f"{reads} to {writes}: memory at ten times the rows", large / small, 1.25)
    found.finish()


if __name__ == "__main__":
    main()
