"""Draw the README's plot, `docs/scoring.png`, from the tables of `docs/performance.md`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A section's title in the plot, the columns of our time, and those of stock's, whose least counts.
PANELS = {
    "The head": ("The head, 8,192 rows", ["Ours, ms"], ["SGLang, ms"]),
    "Scoring through the Engine": (
        "Through the Engine, 64 x 1,024 tokens",
        ["`score`, ms"],
        ["Stock's flat base64, ms", "Stock's lists, ms"],
    ),
}
KS = "0", "20", "128"


def table(section: str) -> dict[str, dict[str, str]]:
    """The first row for each k, in a section's first table."""
    text = (DOCS / "performance.md").read_text().split(f"## {section}\n")[1]
    lines = text[text.index("\n|") + 1 :].split("\n\n")[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[names.index("k")]: dict(zip(names, row, strict=True)) for row in reversed(rows)}


def main() -> None:
    figure = Figure((8, 2.6), layout="constrained")
    for axes, (section, (title, *sides)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        rows = table(section)
        for shift, columns, label, colour in zip(
            (-0.2, 0.2), sides, ("sglang-ext", "stock SGLang"), ("#1f6feb", "#afb8c1"), strict=True
        ):
            ms = [
                min(float(rows[k][c].replace(",", "")) for c in columns if rows[k][c]) for k in KS
            ]
            bars = axes.barh(
                [i + shift for i in range(len(KS))], ms, 0.38, label=label, color=colour
            )
            axes.bar_label(bars, [f"{value:,g}" for value in ms], padding=3, fontsize=9)
        axes.set_yticks(range(len(KS)), [f"k = {k}" for k in KS])
        axes.set_title(f"{title}, ms", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(DOCS / "scoring.png", dpi=110)


if __name__ == "__main__":
    main()
