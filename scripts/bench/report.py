"""Write the docs' tables and the README's plot from `docs/data`.

A page asks for a table with `<!-- table: NAME -->`, and the table follows on the next line.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from bench import results
from bench.paired import Figure, ratio
from bench.results import Case

DOCS = results.DATA.parent
PAGES = DOCS / "performance.md", DOCS.parent / "README.md"
_TABLE = re.compile(r"^(<!-- table: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)
_USAGE = {"scratch_mib": "scratch MiB", "cpu_ms": "CPU seconds for a million tokens"}

Rows = list[list[str]]


def cases(name: str, **fixed: object) -> list[Case]:
    found = [run for run in results.load(name) if fixed.items() <= run["case"].items()]
    return sorted(found, key=lambda run: [(type(x) is str, x) for x in run["case"].values()])


def milliseconds(runs: Sequence[float]) -> str:
    median = float(np.median(runs))
    return f"{median:,.0f}" if median >= 100 else f"{median:.3g}"


def ratios(found: list[Case], label: str, corner: str = "") -> Rows:
    """A column for each case: its floor in ms, and each other variant's time over the floor's."""
    names = (name for run in found for name in run["ms"] if not name.endswith(results.BASELINE))
    floor, *others = dict.fromkeys(names)
    rows = [[corner, *(label.format(**run["case"]) for run in found)]]
    rows.append([f"{floor}, ms", *(milliseconds(run["ms"][floor]) for run in found)])
    for name in others:
        cells = (str(ratio(run["ms"], name, floor)) if name in run["ms"] else "" for run in found)
        rows.append([name, *cells])
    return rows


def turned(rows: Rows) -> Rows:
    return list(map(list, zip(*rows, strict=True)))


def head(width: int) -> Rows:
    found = [run for run in cases("head", width=width) if "candidates" not in run["case"]]
    rows = ratios(found, "{rows:,} rows, k={k}")
    for name in "ours", "SGLang", "vLLM":
        cells = (f"{run['facts']['scratch_mib'][name]:,}" for run in found)
        rows.append([f"scratch MiB, {name}", *cells])
    return [*rows, ["our largest error", *(f"{run['facts']['error']:.1e}" for run in found)]]


def wide_head() -> Rows:
    found = [run for run in cases("head") if "candidates" in run["case"]]
    rows = ratios(found, "{rows:,} rows, k={k:,}, {candidates:,} candidates")
    return turned([*rows, ["scratch MiB", *(str(run["facts"]["scratch_mib"]) for run in found)]])


def training(width: int) -> Rows:
    found = cases("training", width=width)
    rows = ratios(found, "{work}")
    for name in "ours", "TRL", "PyTorch", "Liger":
        mib = (run["facts"]["scratch_mib"].get(name) for run in found)
        rows.append([f"scratch MiB, {name}", *("" if n is None else f"{n:,}" for n in mib)])
    return rows


def evaluation(random_weights: bool) -> Rows:
    found = [run for run in cases("evaluation") if ("shape" in run["case"]) == random_weights]
    return turned(ratios(found, "{task}", "Task"))


def decoding(drafts: int) -> Rows:
    found = cases("decoding", drafts=drafts)
    rows = ratios(found, "{shape}, temperature {temperature:g}")
    if drafts:
        rows.append(["tokens per step", *(str(run["facts"]["tokens_per_step"]) for run in found)])
    for name in dict.fromkeys(name for run in found for name in run["facts"]["late"]):
        late = (run["facts"]["late"].get(name, "") for run in found)
        rows.append([f"tokens late: {name}", *("never" if n is None else str(n) for n in late)])
    return rows


def short_items() -> Rows:
    found = sorted(results.load("short_items"), key=_by_family)
    rows = turned(ratios(found, "{shape}", "Shape"))
    labels = (
        ["on" if case.get("cache") else "off", case["work"], str(case["k"])]
        for case in (run["case"] for run in found)
    )
    columns = ["Prefix cache", "Work", "k"], *labels
    return [[shape, *more, *rest] for (shape, *rest), more in zip(rows, columns, strict=True)]


def _by_family(run: Case) -> tuple[object, ...]:
    return run["case"]["shape"], "cache" in run["case"], run["case"]["work"], run["case"]["k"]


def families() -> Rows:
    """For the README: with the top 20, and with the prefix cache off."""
    shapes: dict[str, list[str]] = {}
    for run in sorted(cases("short_items", k=20), key=_by_family):
        if "cache" not in run["case"]:
            ours, stock = (ratio(run["ms"], name, "documents").median for name in ("ours", "stock"))
            shapes.setdefault(run["case"]["shape"], []).extend([f"**{ours:.2f}**", f"{stock:.2f}"])
    names = [f"{work}, {side}" for work in ("Items", "Questions") for side in ("ours", "stock")]
    return [["Shape", *names], *([k, *cells] for k, cells in shapes.items() if len(cells) == 4)]


def with_usage(
    found: list[Case], label: str, kind: str, cell: Callable[[Case, float], str]
) -> Rows:
    """`ratios`, and for each variant a row that `cell` makes from the median of its usage."""
    rows = ratios(found, label)
    for name in found[0]["ms"]:
        used = (float(np.median(run["facts"]["usage"][name][kind])) for run in found)
        rows.append([f"{_USAGE[kind]}: {name}", *map(cell, found, used)])
    return rows


def many_items() -> Rows:
    return with_usage(cases("many_items"), "{shape}", "scratch_mib", lambda _, mib: f"{mib:.0f}")


def short_rows() -> Rows:
    def seconds(run: Case, ms: float) -> str:
        return f"{ms / run['case']['tokens'] * 1e3:.1f}"

    return with_usage(cases("short_rows"), "k={k}", "cpu_ms", seconds)


def guided_drafts() -> Rows:
    found = cases("guided_drafts")
    paces = ["tokens per step", *(str(run["facts"]["tokens_per_step"]) for run in found)]
    return turned([*ratios(found, "{shape}, scale {scale}"), paces])


def remasking(name: str) -> Rows:
    found = cases(name)
    names = (str(run["case"]["requests"]) + ", spread" * run["case"]["spread"] for run in found)
    return [["Requests", *names], *ratios(found, "")[1:]]


def lambada() -> Rows:
    rows = [["Guidance scale", "Right", "Accuracy", "Perplexity"]]
    for run in cases("lambada"):
        right, passages, perplexity = run["facts"].values()
        cells = f"{right:,}", f"{right / passages:.1%}", f"{perplexity:.2f}"
        rows.append([str(run["case"]["scale"]), *cells])
    return rows


def waits() -> Rows:
    [run] = cases("operation")
    return [["Call", "Longest wait, ms"], *([k, str(Figure.of(v))] for k, v in run["ms"].items())]


def memory() -> Rows:
    found = cases("files")
    names = [f"MiB at {rows}" for rows in found[0]["facts"]["peak_mib"]]
    cells = ([*run["case"].values(), *map(str, run["facts"]["peak_mib"].values())] for run in found)
    return [["Input", "Output", *names], *cells]


def shards() -> Rows:
    [run] = cases("shards")
    peaks = run["facts"]["peak_mib"]
    return [*ratios([run], "Result"), *([f"MiB at {name}", str(peaks[name])] for name in peaks)]


def headline() -> Rows:
    """On the newest release: our time and stock's, over the same job with nothing asked for."""
    scoring = cases("documents")
    sampled = cases("decoding", sglang="1.0.1", drafts=0, temperature=1)

    def cells(found: Iterable[Case], ours: str, *theirs: str) -> Iterable[str]:
        for times in (run["ms"] for run in found):
            floor = next(iter(times))
            yield f"**{ratio(times, ours, floor).median:.2f}**"
            yield f"{min(ratio(times, n, floor).median for n in theirs if n in times):.2f}"

    shapes = [run["case"]["shape"] for run in scoring]
    budgets = "strict, strict budget", "stock, processor budget"
    return [
        ["Job", *(f"{shape}, {side}" for shape in shapes for side in ("ours", "stock"))],
        ["Scoring, with the top 20", *cells(scoring, "score, k=20", "stock, flat, k=20")],
        ["Scoring, with no top k", *cells(scoring, "score, k=0", "stock, k=0")],
        ["Sampling, with the top 20", *cells(sampled, "ours, logprobs", "stock, flat logprobs")],
        ["Sampling, with thinking budgets", *cells(sampled, "ours, budget", *budgets)],
    ]


TABLES: dict[str, Callable[[], Rows]] = {
    "headline": headline,
    "head, 1024": partial(head, 1024),
    "head, 4096": partial(head, 4096),
    "scoring": lambda: ratios(cases("documents"), "{shape}"),
    "decoding": partial(decoding, 0),
    "speculative decoding": partial(decoding, 3),
    "remasking step": lambda: turned(ratios(cases("remasking_step"), "{logits}: {filters}")),
    "remasking": lambda: turned(remasking("remasking")),
    "remasking parts": partial(remasking, "remasking_parts"),
    "lambada": lambada,
    "evaluation": partial(evaluation, False),
    "evaluation, GPU": partial(evaluation, True),
    "families": families,
    "short items": short_items,
    "item sizes": lambda: turned(ratios(cases("item_sizes"), "{work}")),
    "many items": many_items,
    "short rows": short_rows,
    "guided drafts": guided_drafts,
    "lambada time": lambda: ratios(cases("lambada_time"), "Result"),
    "training, 1024": partial(training, 1024),
    "training, 4096": partial(training, 4096),
    "hidden states": lambda: ratios(cases("hidden_states"), "{documents} documents"),
    "wide head": wide_head,
    "waits": waits,
    "memory": memory,
    "shards": shards,
}


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        names, *rows = (f"| {' | '.join(row)} |\n" for row in TABLES[found[2]]())
        return "".join([found[1], names, "|---" * (names.count("|") - 1) + "|\n", *rows])

    return _TABLE.sub(table, page)


def plot() -> None:
    from matplotlib import figure

    bars = {
        "plain prefill": ("prefill", "#57606a"),
        "sglang-ext": ("score, k=20", "#1f6feb"),
        "stock SGLang 1.0.1": ("stock, flat, k=20", "#afb8c1"),
    }
    found, page = cases("documents"), figure.Figure((8, 1.9), layout="constrained")
    for axes, run in zip(page.subplots(1, len(found), sharey=True), found, strict=True):
        runs = [run["ms"][name] for name, _ in bars.values()]
        drawn = axes.barh(list(bars), np.median(runs, 1), color=[c for _, c in bars.values()])
        axes.bar_label(drawn, [f"{milliseconds(each)} ms" for each in runs], padding=3, fontsize=9)
        axes.set_title(f"{run['case']['shape']}: 32 x 1,024 tokens, top 20", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    page.savefig(DOCS / "scoring.png", dpi=110)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
    plot()
