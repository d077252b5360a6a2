"""`sglang-ext score`, from text in a file to Parquet over HTTP: short rows, and long ones."""

import argparse
import contextlib
import gc
import io
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from bench import models, results
from bench.paired import GPU, in_turns, ratio, timed
from bench.servers import launched
from sglang_ext import cli, score

SHORT, LONG, TOKENS, LIMIT = 32, 1024, 1 << 18 if GPU else 1 << 12, 1.6


def write_files(lambada: Path, model: str, folder: Path) -> np.ndarray:
    """The same text in rows of each length. Returns its ids."""
    with lambada.open(encoding="utf-8") as file:
        text = " ".join(json.loads(line)["text"] for line in file)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = np.array(tokenizer.encode(text, verbose=False)[:TOKENS])
    for length in SHORT, LONG:
        rows = ({"text": row} for row in tokenizer.batch_decode(ids.reshape(-1, length)))
        (folder / f"{length}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ids


def command(url: str, path: Path, k: int) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        output = path.with_suffix(".parquet")
        cli.main(["score", str(path), f"--url={url}", f"--top-k={k}", f"--output={output}"])


def measure(
    found: results.Results, shape: str, url: str, folder: Path, ids: np.ndarray, rounds: int
) -> None:
    documents = [{"continuation": row} for row in ids.reshape(-1, LONG)]
    gc.freeze()  # the command's own process holds neither torch nor transformers
    for k in 0, 20:
        variants = {
            "long rows": timed(partial(command, url, folder / f"{LONG}.jsonl", k)),
            "short rows": timed(partial(command, url, folder / f"{SHORT}.jsonl", k)),
            "long rows, as ids and with no files": timed(partial(score, url, documents, top_k=k)),
        }
        rows = pq.read_table(folder / f"{SHORT}.parquet").to_pylist()[:: TOKENS // SHORT // 16]
        alone = score(url, [{"continuation": row["text"]} for row in rows])
        for row, result in zip(rows, alone, strict=True):
            np.testing.assert_allclose(row["score"]["logprobs"], result.logprobs, atol=0.25)
        found.add({"shape": shape, "k": k}, times := in_turns(variants, rounds), tokens=TOKENS)
        found.at_most(f"k={k}", ratio(times, "short rows", "long rows"), LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lambada", type=Path, help="the path of lambada_test.jsonl")
    parser.add_argument("--shape", choices=models.SHAPES, default=models.default_shape("0.6B"))
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--flags", default="", help="further flags for the server")
    results.add_options(parser, rounds=6)
    args = parser.parse_args()
    found = results.Results("short_rows", args.data)
    with tempfile.TemporaryDirectory() as name:
        model = models.write_checkpoint(Path(name, "model"), args.shape, args.tokenizer)
        ids = write_files(args.lambada, model, Path(name))
        with launched(model, args.port, f"--max-total-tokens 24000 {args.flags}") as url:
            measure(found, args.shape, url, Path(name), ids, args.rounds)
    found.finish()


if __name__ == "__main__":
    main()
