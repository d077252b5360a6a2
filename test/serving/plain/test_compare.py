"""`sglang-ext compare`, on tiny models of two widths."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from support.checkpoints import llama2_tokenizer, tiny_llama, tiny_tokenizer
from support.files import load, opened, save, snapshot
from support.harness import COMMAND, GPU, TOLERANCE, output_of, serve, server_flags
from support.proxy import proxy
from support.scored import close, pick, random_ids, reference

from sglang_ext.cli import main

ROWS = [{"id": n, "context": [5], "continuation": random_ids(3 + n % 7, n)} for n in range(100)]


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Its tokenizer has the same vocabulary, but another chat template, and doubles each x."""
    folder = tmp_path_factory.mktemp("narrow")
    tiny_llama(folder, seed=1, hidden_size=128)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(":", "=")
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("x", "xx")
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def urls(server, narrow, tmp_path_factory):
    """Of the two models. The second has a copy of its checkpoint, which a test may change."""
    copy = shutil.copytree(narrow, tmp_path_factory.mktemp("served") / "narrow")
    with serve(copy) as second:
        yield server.url, second.url, copy


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        code = 0
        try:
            main(["compare", *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
        printed = capfd.readouterr()
        assert code == status, printed.err
        return printed

    return run


def expected_kl(models, context, continuation, k=None):
    p, q = (np.exp(reference(model, context, continuation)) for model in models)
    if k:
        top = np.argsort(-p)[:, :k]
        p, q = (np.c_[pick(rows, top), 1 - pick(rows, top).sum(1)] for rows in (p, q))
    return (p * np.log(p / q)).sum(1)


def check_output(name, models, k=None):
    rows = load(name)
    assert [{key: row[key] for key in ROWS[0]} for row in rows] == ROWS
    for row in rows[::9]:
        found, item = row["comparison"], (row["context"], row["continuation"])
        if not (GPU and k):  # in bf16, another token may be the last of the top k
            close(found["kl"], expected_kl(models, *item, k))
        for side, model in zip(("reference", "other"), models, strict=True):
            close(found[f"{side}_logprobs"], pick(reference(model, *item), item[1]))
    return np.concatenate([row["comparison"]["kl"] for row in rows])


def test_two_named_models_run_one_after_the_other(tiny, narrow, tmp_path):
    command = [COMMAND, "compare"]
    command += [tiny, narrow, "--json", "--output", tmp_path / "out.parquet", *server_flags()]
    text = "".join(json.dumps(row) + "\n" for row in ROWS)
    command.append("--other-flags=--chunked-prefill-size 64")
    found = json.loads(output_of(*command, stdin=text, starts=2))
    each = check_output(f"{tmp_path}/out.parquet", (tiny, narrow))
    assert (found["exact"], found["tokens"]) == (True, len(each))
    assert [found["kl"][key] for key in ("mean", "median", "p99", "max")] == pytest.approx(
        [each.mean(), *np.quantile(each, [0.5, 0.99, 1])]
    )
    results = [row["comparison"] for row in load(f"{tmp_path}/out.parquet")]
    kl, p, q = (
        [np.array(x[key]) for x in results]
        for key in ("kl", "reference_logprobs", "other_logprobs")
    )
    for name, items in ("kl", kl), ("log_perplexity_ratio", list(map(np.subtract, p, q))):
        mean = np.concatenate(items).mean()
        error = np.std([(x - mean).sum() for x in items], ddof=1) * len(items) ** 0.5 / len(each)
        assert [found[name]["mean"], found[name]["stderr"]] == pytest.approx([mean, error])
    change = np.exp(np.concatenate(q)) - np.exp(np.concatenate(p))
    assert found["delta_p"] == pytest.approx(
        {"mean": change.mean(), "rms": np.mean(change**2) ** 0.5}
    )


def test_the_lower_bound(run, urls, tiny, narrow):
    save("in.jsonl", ROWS)
    printed = run(*urls[:2], "in.jsonl", "--top-k", 3, "--output", "bound.jsonl")
    assert "a lower bound, from the reference's top 3" in printed.out
    assert "exact" in run(*urls[:2], "bound.jsonl", "--output", "exact.jsonl").out
    bound = check_output("bound.jsonl", (tiny, narrow), k=3)
    assert (bound < check_output("exact.jsonl", (tiny, narrow))).all()
    same = json.loads(run(urls[0], urls[0], "in.jsonl", "--top-k", 1000, "--json").out)
    assert same["kl"]["max"] < 1e-4 and not same["exact"]


@pytest.mark.parametrize("side", [1, -1])
def test_a_head_that_is_not_the_servers_gives_the_bound(run, urls, tiny, narrow, side):
    save("in.jsonl", ROWS)
    weights = urls[2] / "model.safetensors"
    kept = weights.rename("kept")
    try:
        if side == 1:
            tiny_llama(urls[2], seed=2, hidden_size=128)
        printed = run(*urls[:2][::side], "in.jsonl", "--json", "--output", "out.jsonl")
    finally:
        kept.replace(weights)
    assert not json.loads(printed.out)["exact"] and "lower bound" in printed.err
    check_output("out.jsonl", (tiny, narrow)[::side], k=100)


def test_pairs_long_rows_bad_rows_and_the_page(run, urls, tiny, narrow):
    long, encode = random_ids(600, 0), transformers.AutoTokenizer.from_pretrained(tiny).encode
    rows = [{"prompt": "a", "chosen": "<b>é", "rejected": "no"}, {"text": [5000]}, {"text": long}]
    save("in.jsonl", rows)
    assert "line 2" in run(*urls[:2], "in.jsonl", status=1).err
    flags = "--skip-errors --stride 100 --output out.jsonl --html page.html"
    assert "1 rows skipped" in run(*urls[:2], "in.jsonl", *flags.split()).out
    pair, bad, cut = load("out.jsonl")
    chosen = expected_kl((tiny, narrow), encode("a"), encode("<b>é"))
    close(pair["chosen_comparison"]["kl"], chosen)
    assert bad["comparison"] is None and "5000" in bad["comparison_error"]
    close(cut["comparison"]["kl"][-88:], expected_kl((tiny, narrow), long[87:512], long[512:]))

    page = Path("page.html").read_text()
    assert "<b>" not in page and "Divergence on in.jsonl" in page
    shades, notes = zip(
        *re.findall(r'token s(\d+)[^"]*" data-note="KL (\S+)', page.split("</aside>")[1])[:3],
        strict=True,
    )
    close(list(map(float, notes)), pair["chosen_comparison"]["kl"][:3], 0.06)
    assert list(map(int, shades)) == [min(12, int(3 * np.log10(float(n)) + 10)) for n in notes]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_begins_with_an_overview_and_has_a_limit(run, urls, monkeypatch):
    monkeypatch.setattr("sglang_ext.cli.compare.html._ITEM_BYTES", 60_000)
    monkeypatch.setattr("sglang_ext.cli.compare.html.KlPage.most_tokens", 8)
    save("in.jsonl", [row | {"id": f"<i>{row['id']}"} for row in ROWS])
    printed = run(*urls[:2], "in.jsonl", "--output", "out.jsonl", "--html", "page.html").out
    kl = [row["comparison"]["kl"] for row in load("out.jsonl")]
    assert 60_000 < Path("page.html").stat().st_size < 90_000
    with opened("page.html") as page:
        assert page.locator("header + aside .summary").inner_text() == printed.strip()
        counts = list(map(int, page.locator(".histogram .number").all_inner_texts()))
        edges = [0, *np.logspace(-3, 2 / 3, 12), np.inf]
        assert counts == np.histogram(np.concatenate(kl), edges)[0].tolist()
        worst = sorted(((value, n) for n, item in enumerate(kl) for value in item), reverse=True)
        places = [f"Item {n + 1} · id <i>{n}" for _, n in worst[:20]]
        assert (
            page.locator(".worst th").all_inner_texts() == places and not page.locator("i").count()
        )
        shown = page.locator("section").count()
        assert f"the first {shown} of 100 items" in page.locator(".cut").inner_text()
        longest = page.locator("section").nth(6)
        assert "first 8 are" in longest.inner_text() and longest.locator(".token").count() <= 8


def test_unequal_tokenizers_are_an_error_before_any_model_loads(run, urls, tiny, tmp_path):
    save("in.jsonl", ROWS)
    llama2_tokenizer().save_pretrained(other := shutil.copytree(tiny, tmp_path / "other"))
    for reference_model in urls[0], tiny:
        message = run(reference_model, other, "in.jsonl", status=1).err
        assert "different tokenizers" in message and "Loading" not in message


@pytest.mark.parametrize("flags", [[], ["--top-k=2"], ["--top-k=2", "--skip-errors"]])
@pytest.mark.parametrize(
    "row", [{"context": [{"role": "user", "content": "a"}], "continuation": "b"}, {"text": "x"}]
)
def test_a_row_that_becomes_other_tokens_is_an_error(run, urls, row, flags):
    save("in.jsonl", [row] * 20)
    message = run(*urls[:2], "in.jsonl", *flags, status=1).err
    assert re.search("line 1: .* templates differ\n$", message)


@pytest.mark.parametrize(("output", "k"), [("out.jsonl", None), ("out.parquet", 3)])
def test_a_comparison_resumes(run, urls, tiny, narrow, output, k):
    arguments = [*urls[:2], "in.jsonl", "--json", *([f"--top-k={k}"] if k else [])]
    save("in.jsonl", ROWS)
    whole = json.loads(run(*arguments).out)
    save("in.jsonl", [*ROWS[:30], {"text": [5000]}])
    assert "30 rows are kept" in run(*arguments, "--output", output, status=1).err

    save("in.jsonl", ROWS)
    before, again = snapshot(), ["--output", output, "--resume"]
    assert "another --top-k" in run(*arguments[:4], *again, "--top-k=2", status=1).err
    assert "another --stride" in run(*arguments, *again, "--stride=9", status=1).err
    assert "another model" in run(urls[0], urls[0], *arguments[2:], *again, status=1).err
    assert snapshot() == before

    with proxy(urls[1]) as relay:
        found = json.loads(run(urls[0], relay.url, *arguments[2:], *again, "--html=page.html").out)
    calls = [json.loads(call) for call in relay.calls]
    assert sum(
        len(call["items"]) for call in calls if call.get("on_error") and "tokenize_only" not in call
    ) == 70 + (8 if GPU else 1)
    check_output(output, (tiny, narrow), k)
    assert Path("page.html").read_text().count("<section>") == 100
    for summary in found, json.loads(run(*arguments, *again).out):
        assert (summary["tokens"], summary["exact"]) == (whole["tokens"], k is None)
        for key in "kl", "perplexity", "top1_agreement":
            assert summary[key] == pytest.approx(whole[key], rel=TOLERANCE)
