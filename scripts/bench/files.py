"""`sglang-ext score`: its memory at ten times the rows, and its time at ten times the files."""

import csv
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

from bench import engines, results
from bench.paired import in_turns

# Even the smaller file is several times DuckDB's buffers, which a shorter one does not fill.
ROWS, PADDING = 3000, 32000
SHARDS, SHARD_ROWS, ROUNDS = 100, 64, 5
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


def run(url: str, source: Path, output: str, count: int) -> int:
    """Score `count` rows, and return the command's peak memory in MiB."""
    command = [sys.executable, "-c", "from sglang_ext.cli import main; main()", "score"]
    command += [str(source), "--url", url, "--output", output]
    peak = 0
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        with ThreadPoolExecutor() as pool, suppress(psutil.NoSuchProcess):
            messages = pool.submit(process.stderr.read)
            while not messages.done():
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)
        if f"{count} items, {2 * count} tokens" not in messages.result():
            raise SystemExit(messages.result())
    return round(peak / 2**20)


def peak_mib(url: str, count: int, reads: str, writes: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write(source := Path(folder, f"in.{reads}"), count)
        return run(url, source, f"{folder}/out.{writes}", count)


def shards(url: str, found: results.Results) -> None:
    peaks: dict[str, int] = {}

    def timed(name: str, count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "in")).mkdir()
            for number in range(count):
                (source / f"{number}.jsonl").write_text('{"text": "ab"}\n' * SHARD_ROWS)
            began = time.perf_counter()
            peak = run(url, source, f"{folder}/out/", count * SHARD_ROWS)
            peaks[name] = max(peak, peaks.get(name, 0))
            return (time.perf_counter() - began) * 1e3

    runs = {f"{n:,} files": partial(timed, f"{n:,} files", n) for n in (SHARDS, 10 * SHARDS)}
    found.add({"rows": SHARD_ROWS}, in_turns(runs, ROUNDS), peak_mib=peaks)


def main() -> None:
    engines.add_options(parser := results.parser(__doc__))
    parser.add_argument("--shards", action="store_true", help="many files, into a folder")
    args = parser.parse_args()
    options = engines.ENGINE_OPTIONS | args.engine
    with (
        results.Results("shards" if args.shards else "files", args.data) as found,
        tempfile.TemporaryDirectory() as folder,
        engines.server(small_model(Path(folder)), stock=False, **options) as url,
    ):
        if args.shards:
            return shards(url, found)
        for reads, writes in FORMATS.items():
            peaks = {f"{n:,} rows": peak_mib(url, n, reads, writes) for n in (ROWS, 10 * ROWS)}
            found.add({"reads": reads, "writes": writes}, {}, peak_mib=peaks)


if __name__ == "__main__":
    main()
