"""A folder as the output: workers that share nothing else, on a disk and on S3."""

import io
import json
import subprocess
import threading
import zipfile
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from support.files import load, save, snapshot
from support.harness import COMMAND
from support.proxy import proxy
from support.scored import close

SIZES = [0, 1, 700, *range(3, 20)]
SHARDS = [
    [{"id": f"{n}.{i}", "text": f"Row {i} of {n}."} for i in range(x)] for n, x in enumerate(SIZES)
]


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield str(tmp_path)
        return
    (store := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*store.get_host_and_port()))
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED":
        monkeypatch.setenv(name, "true")
    fsspec.filesystem("s3").mkdir("corpus")
    yield "s3://corpus"
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    store.stop()


def tables_in(folder):
    system, path = fsspec.core.url_to_fs(folder, use_listings_cache=False)
    names = (name for name in system.find(path) if not Path(name).name.startswith("."))
    return {Path(x).name: pq.read_table(io.BytesIO(system.cat(x))).to_pylist() for x in names}


def with_other_logprobs(reply):
    """What a model of the same name and other weights would answer."""
    reply = json.loads(reply)
    for result in reply["results"]:
        if "logprobs" in result:
            size = result["logprobs"]["shape"][0]
            result["logprobs"] |= {
                "data": "A" * (16 * size // 3 + (size % 3 > 0)) + "=" * (-size % 3)
            }
    return json.dumps(reply).encode()


def test_workers_are_killed_doubled_and_renumbered(run, server, root, capfd):
    for number, rows in enumerate(SHARDS):
        with fsspec.open(f"{root}/in/{number:02}.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    arguments = f"{root}/in/*.jsonl --output {root}/out/ --resume"

    def worker(shard, url=server.url):
        return subprocess.Popen(
            [COMMAND, "score", *arguments.split(), "--url", url, "--shard", shard]
        )

    with proxy(server.url) as relay:
        reached = threading.Event()
        relay.intercept = lambda _, body: (reached.set() or 503) if b"Row 9 of 2." in body else None
        doomed, *others = worker("2/3", relay.url), worker("0/3"), worker("1/3"), worker("1/3")
        assert reached.wait(120)
        doomed.kill()
        assert [each.wait() for each in (doomed, *others)] == [-9, 0, 0, 0]
    assert sorted(tables_in(f"{root}/out")) == [f"{n:02}.parquet" for n in range(20) if n % 3 < 2]

    run(f"{arguments} --shard 0/2")
    with proxy(server.url) as relay:
        totals = run(f"{arguments} --url {relay.url}").splitlines()[-1].strip()
    sent = b"".join(relay.calls)
    assert [n for n in range(3, 20) if f"Row 1 of {n}.".encode() in sent] == [5, 11, 17]
    plain = run(f"{root}/in --output plain.parquet").splitlines()[-1].strip()
    assert totals.split("perplexity")[0] == plain.split("perplexity")[0]
    found = [row for _, rows in sorted(tables_in(f"{root}/out").items()) for row in rows]
    for row, expected in zip(found, load("plain.parquet"), strict=True):
        close(row.pop("score")["logprobs"], expected.pop("score")["logprobs"])
        assert row == expected

    renamed = lambda reply: reply.replace(b'"name":"', b'"name":"other')  # noqa: E731
    for edit, cause in (renamed, "another model"), (with_other_logprobs, "another result"):
        with proxy(server.url) as relay:
            relay.intercept = lambda *_, edit=edit: edit
            assert cause in run(f"{arguments} --url {relay.url} --shard 1/7", status=1)
    assert "another --top-k" in run(f"{arguments} --top-k 1", status=1)
    assert "another --top-k" in run(f"{arguments.removesuffix(' --resume')} --top-k 1", status=1)


def test_names_in_the_folder(run):
    for name in "lang=en/a.jsonl", "lang=de/a.v2.jsonl":
        Path("in", name).parent.mkdir(parents=True)
        save(f"in/{name}", [{"text": "Hello"}, {"text": ""}])
    flags = "--no-arrays --resume --template {{lang}}:"
    for _ in range(2):  # the output is not read as input, and its rows are checked
        assert "2 of 4 rows skipped" in run(f"in --output in/out/ {flags}")
    assert sorted(map(str, Path("in/out").rglob("*.*"))) == [
        "in/out/lang=de/a.v2.parquet", "in/out/lang=en/a.parquet",
    ]  # fmt: skip
    rows = pq.read_table("in/out").to_pylist()
    assert [row["lang"] for row in rows] == ["de", "de", "en", "en"] and rows[1]["score"] is None
    assert rows[0]["score"]["sum_logprob"] != rows[2]["score"]["sum_logprob"]


def test_nothing_is_lost_or_taken_for_done(run):
    for folder in "abc":
        Path(folder).mkdir()
        save(f"{folder}/0.jsonl", [{"text": f"In {folder}"}])
    save("a/1.jsonl", [{"text": "Good"}, {"text": [10**6]}])
    assert "a/1.jsonl, line 2" in run("a --output out/", status=1)
    assert list(tables_in("out")) == ["0.parquet"]

    run("b/0.jsonl --output c/0.parquet")
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("/up.jsonl", '{"text": "Up"}')
    save("a/0.jsonl", [{"text": "Another row"}])
    before = snapshot()
    for arguments, cause in {
        "a --output out/ --resume": "is not that file",  # it has changed
        "b --output out/ --resume": "is not that file",  # its twin has that name
        "b --output out/": "is not that file",
        "b --output c/": "is in the way",
        "c --output new/": "would both be written to 0.parquet",
        "c/0.parquet --output c/": "would overwrite the input",
        "d.zip --output new/": "stays within",
        "b --output new/ --limit 1": "need a file",
        "b --output new.parquet --shard 0/2": "needs a folder",
    }.items():
        assert cause in run(arguments, status=1), arguments
    assert "I from 0 to N - 1" in run("b --output new/ --shard 2/2", status=2)
    assert snapshot() == before
