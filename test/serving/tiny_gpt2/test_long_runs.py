"""What a long run meets: bad rows, lost servers, earlier outputs, and changes before a resume."""

import json
import os
import re
import socket
import subprocess
import threading
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import load, save, snapshot
from support.harness import COMMAND, free_port
from support.proxy import proxy

from sglang_ext import score
from sglang_ext.client import http

OUTPUTS = pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
ROWS = [{"id": n, "text": f"Row {n}", "other": "b"} for n in range(40)]


@pytest.fixture
def relay(server, monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0.01)
    with proxy(server.url) as relay:
        yield relay


@OUTPUTS
def test_the_rows_before_a_bad_one_are_kept(run, output):
    bad = "a " * 1100
    rows = [*ROWS[:20], ROWS[20] | {"text": bad}, *ROWS[21:30], ROWS[30] | {"text": bad}, ROWS[31]]
    save("in.jsonl", rows)
    messages = run(f"in.jsonl --output {output}", status=1)
    assert "line 21: " in messages and "20 rows are kept" in messages
    assert "30 items" in (messages := run(f"in.jsonl --output {output} --resume --skip-errors"))
    assert "2 of 32 rows skipped" in messages
    found = load(output)
    assert [row["id"] for row in found] == list(range(32))
    failed = [(row["id"], bool(row["score_error"])) for row in found if row["score"] is None]
    assert failed == [(20, True), (30, True)] and not found[0].get("score_error")
    assert "2 of 32 rows skipped" in run(f"in.jsonl --output {output} --resume")
    assert load(output) == found


def test_skip_errors_passes_malformed_lines_but_no_bad_option(run):
    Path("in.jsonl").write_text('{oops\n{"text": "a"}\n{"body": "b"}\n{"text": [99999]}\n')
    run("in.jsonl --skip-errors --output out.jsonl --html page.html")
    assert [row.get("score_error", "")[:8] for row in load("out.jsonl")] == [
        "not JSON", "", "expected", "continua",
    ]  # fmt: skip
    before = snapshot()
    flags = "in.jsonl --skip-errors --output out.jsonl"
    assert "candidate_ids: token id 99999" in run(f"{flags} --candidate-ids 99999", status=1)
    assert snapshot() == before
    assert "the earlier output stays" in run(f"{flags} --field none", status=1)
    assert before.items() <= snapshot().items()


@OUTPUTS
def test_an_earlier_output_survives_until_a_run_ends_well(run, relay, output):
    save("in.jsonl", ROWS)
    run(f"in.jsonl --output {output} --html page.html")
    finished, again = snapshot(), f"in.jsonl --output {output} --html page.html --temperature 2"

    relay.intercept = lambda number, body: 500 if b"Row 9" in body else None
    assert "8 rows are kept" in run(f"{again} --url {relay.url}", status=1)
    assert finished.items() < (unfinished := snapshot()).items()
    assert "cannot reach" in run(f"{again} --url http://127.0.0.1:{free_port()}", status=1)
    assert snapshot() == unfinished
    run(f"{again} --url {relay.url} --ranks", status=1)
    assert {*unfinished.values()} - {unfinished["page.html.partial"]} < {*snapshot().values()}

    run(f"{again} --ranks --resume")
    assert snapshot().keys() == finished.keys()
    assert [(row["id"], len(row["score"]["ranks"])) for row in load(output)] == [
        (n, 2) for n in range(40)
    ]


@OUTPUTS
def test_resume_names_a_change(run, model, relay, output):
    save("in.jsonl", ROWS[:3])
    run((same := f"in.jsonl --output {output}") + (ids := " --candidate-ids 1,2"))
    if output == "out.jsonl":
        record = json.loads(Path("out.jsonl.run").read_text())
    else:
        record = json.loads(pq.read_schema(output).metadata[b"sglang_ext.run"])
    assert (record["model"]["name"], record["columns"]) == (model, ["text"])
    relay.intercept = lambda *_: lambda reply: reply.replace(model.encode(), b"another")

    for count in 3, 5:  # finished, and with rows to go
        save("in.jsonl", ROWS[:count])
        before = snapshot()
        for change, words in {
            "--field other": "another --field",
            "--candidate-ids 1,3": "another --candidate-ids: [1, 2], and not [1, 3]",
            "--temperature 2": "another --temperature",
            "--stride 4": "another --stride",
            f"--url {relay.url}": f"another model: {model}, and not another",
        }.items():
            change += ids * ("candidate" not in change)
            assert words in run(f"{same} --resume {change}", status=1)
            assert snapshot() == before
    save("in.jsonl", [ROWS[0], ROWS[1] | {"id": 7}, *ROWS[2:5]])
    assert 'line 2 of the input: "id" differs' in run(f"{same}{ids} --resume", status=1)
    save("in.jsonl", ROWS[:5])
    assert "5 items" in run(f"{same}{ids} --resume --url {relay.url} --any-model")


def test_a_run_outlasts_a_server_that_is_away_or_busy(run, relay):
    save("in.jsonl", ROWS)
    relay.intercept = lambda number, body: {1: 503, 2: "drop", 3: 429, 5: "drop"}.get(number)
    run(f"in.jsonl --url {relay.url}/v1/logprobs --output out.jsonl")
    assert [row["id"] for row in load("out.jsonl")] == list(range(40)) and len(relay.calls) == 7
    relay.intercept = lambda *_: 503
    assert "answered 503" in run(f"in.jsonl --url {relay.url} --retries 2", status=1)


def test_a_model_that_changes_stops_the_run(run, model, relay):
    save("in.jsonl", ROWS)
    relay.intercept = lambda n, _: (n > 1 or None) and (lambda r: r.replace(model.encode(), b"new"))
    messages = run(f"in.jsonl --url {relay.url} --concurrency 1 --output out.jsonl", status=1)
    assert "another model" in messages and len(load("out.jsonl")) == 8


def test_calls_are_in_flight_together_and_written_in_order(run, relay):
    """No call is answered until all three have come, and the first is answered last."""
    save("in.jsonl", ROWS)
    arrived, answered = threading.Barrier(3, timeout=60), threading.Semaphore(0)

    def intercept(number, body):
        arrived.wait()
        if b"Row 0" in body:
            assert answered.acquire(timeout=60) and answered.acquire(timeout=60)
        return lambda reply: answered.release() or reply

    relay.intercept = intercept
    run(f"in.jsonl --url {relay.url} --retries 0 --output out.jsonl")
    assert [row["id"] for row in load("out.jsonl")] == list(range(40))


def test_a_key_is_trimmed_and_never_printed(run, relay, monkeypatch):
    save("in.jsonl", ROWS[:1])
    monkeypatch.setenv("SGLANG_API_KEY", "secret\r\n")
    run(f"in.jsonl --url {relay.url}")
    assert relay.keys == {"Bearer secret"}
    monkeypatch.setenv("SGLANG_API_KEY", "sec\nret")
    assert "API key" in (messages := run(f"in.jsonl --url {relay.url}", status=1))
    assert "sec" not in messages


def test_own_fields_come_back_as_they_were(run):
    Path("a.csv").write_text("id;text\r\n007;a\r\n")
    Path("b.json").write_text(f'[{{"id": {10**30 + 1}, "text": "a"}}]')
    run("a.csv --output out.jsonl b.json")
    assert [row["id"] for row in load("out.jsonl")] == ["007", 10**30 + 1]
    assert "2 items" in run("a.csv b.json --output out.jsonl --resume")


def sent(relay):
    """The items of each call, and whether it only tokenized them."""
    calls = map(json.loads, relay.calls)
    return [(call["items"], call.get("tokenize_only", False)) for call in calls]


def test_bad_rows_are_sent_once_and_the_others_are_packed(run, server, relay):
    rows = [{"text": [99999 if n % 10 == 3 else 5, 1000 + n]} for n in range(1016)]
    save("in.jsonl", rows)
    flags = f"in.jsonl --url {relay.url} --skip-errors --concurrency 1 --output out.jsonl"
    server.flush()
    start = len(server.log())
    assert "102 of 1016 rows skipped" in run(flags)
    server.flush()
    calls = [items for items, _ in sent(relay)]
    assert [item["continuation"] for call in calls for item in call] == [x["text"] for x in rows]
    assert [row["score"] and row["score"]["token_ids"] for row in load("out.jsonl")] == [
        None if n % 10 == 3 else row["text"] for n, row in enumerate(rows)
    ]
    # The first four calls have too few good items for a pack: 108 in all. The other three have 806.
    requests = sum(map(int, re.findall(r"#new-seq: (\d+)", server.log()[start:])))
    assert list(map(len, calls)) == [8, 16, 32, 64, 128, 256, 512] and 3 <= requests <= 108 + 12


def test_a_stride_sends_a_short_row_once(run, relay):
    dense, long = "a,b," * 5, "word " * 40  # the first looks short, and has 20 tokens
    save("in.jsonl", [{"text": text} for text in ("Short.", dense, long)])
    run(f"in.jsonl --url {relay.url} --stride 8 --window 16 --output out.jsonl")
    texts = [([x["continuation"] for x in items], only) for items, only in sent(relay)[1:]]
    assert texts[:2] == [(["Short.", dense], False), ([dense, long], True)] and len(texts) == 3
    assert len(texts[2][0]) == 2 + 5
    found = [row["score"] for row in load("out.jsonl")]
    assert [len(x["logprobs"]) for x in found] == [2, 20, 41] and "input_ids" not in found[0]


@OUTPUTS
def test_a_row_whose_logprobs_are_not_finite(run, relay, output):
    """The server's side of this is tested with broken weights."""

    def spoil(reply):
        reply = json.loads(reply)
        reply["results"][1] = {"error": {"code": "not_finite", "message": "not finite"}}
        return json.dumps(reply).encode()

    save("in.jsonl", ROWS)
    relay.intercept = lambda _, body: spoil if b'"Row 9"' in body else None
    flags = f"in.jsonl --url {relay.url} --output {output}"
    assert "line 10: not finite" in (messages := run(flags, status=1))
    assert "9 rows are kept" in messages
    assert "39 items" in run(f"{flags} --resume --skip-errors")
    assert [row["id"] for row in load(output) if row["score"] is None] == [10]


@OUTPUTS
def test_a_second_run_on_one_output_is_refused(run, relay, output):
    save("in.jsonl", ROWS)
    arrived, refused = threading.Event(), threading.Event()
    relay.intercept = lambda *_: arrived.set() or (refused.wait(60) and None)
    arguments = [COMMAND, "score", "in.jsonl", "--url", relay.url, "--output", output]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as first:
        assert arrived.wait(60)
        os.symlink(output, f"link.{output}")
        for flags in output, f"{output} --resume", f"link.{output}":
            assert "another run is writing" in run(f"in.jsonl --output {flags}", status=1)
        refused.set()
    assert first.returncode == 0 and [row["id"] for row in load(output)] == list(range(40))
    assert not Path(f"{output}.lock").exists()


@OUTPUTS
def test_an_empty_text_keeps_its_row(run, output):
    rows = [{"text": ""}] * 9 + [{"text": "a"}, {"prompt": "q", "chosen": "a", "rejected": ""}]
    save("in.jsonl", rows)
    for flags in "--top-k 5", "--resume --html page.html":
        assert "10 of 11 rows skipped as empty" in run(f"in.jsonl --output {output} {flags}")
        *empty, good, pair = load(output)
        assert [(row["score"], "score_error" in row) for row in empty] == [(None, False)] * 9
        assert good["score"]["logprobs"] and pair["chosen_score"] and not pair["rejected_score"]


def test_the_run_says_what_it_scores(run):
    save("in.jsonl", [{"Prompt": "q", "chosen": "a", "rejected": "b", "text": None}])
    assert 'Scoring "chosen" and "rejected", after "prompt"\n' in run("in.jsonl")
    assert 'Scoring "chosen", with no column as' in run("in.jsonl --field chosen --context-field=")


def test_each_result_column_keeps_its_record(run):
    save("in.jsonl", ROWS[:2])
    run("in.jsonl --output a.jsonl --temperature 2")
    run("a.jsonl --output b.parquet --score-field ref --temperature 3")
    run("b.parquet --output c.jsonl --score-field third")
    run("c.jsonl --output d.jsonl --temperature 4")
    for name, expected in (
        ("c", {"score": 2, "ref": 3, "third": 1}),
        ("d", {"score": 4, "ref": 3, "third": 1}),
    ):
        record = json.loads(Path(f"{name}.jsonl.run").read_text())
        options = [each["options"] for each in (record, *record["earlier"])]
        assert len(options) == 3
        assert {each["--score-field"]: each["--temperature"] for each in options} == expected


@OUTPUTS
def test_an_output_from_earlier_rules_is_not_continued_by_these(run, output):
    """Version 0.1.0 scored the first row with no context, as the flag does here."""
    rows = [{"prompt": "Once upon", "continuation": " a time"}, *[{"continuation": "a"}] * 12]
    save("in.jsonl", rows[:-1])
    run("in.jsonl --output out.jsonl --context-field=")
    if output == "out.parquet":
        pq.write_table(pa.Table.from_pylist(load("out.jsonl")), output)
    Path("out.jsonl.run").unlink()
    save("in.jsonl", rows)
    before = snapshot()
    assert "line 1 now gets another result" in run(f"in.jsonl --output {output} --resume", status=1)
    assert snapshot() == before


def test_a_connection_is_probed_so_that_a_lost_host_shows(server):
    score(server.url, [{"continuation": "a"}])
    port = int(server.url.rpartition(":")[2])
    [own, *_] = [x for x in psutil.Process().net_connections() if x.raddr and x.raddr.port == port]
    with socket.fromfd(own.fd, own.family, own.type) as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 60_000
