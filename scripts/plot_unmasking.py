"""Draw a reply of a Remasking server, coloured by the step that fixed each token."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import httpx
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

COLUMNS = 16


def draw(texts: Sequence[str], steps: Sequence[int], offset: int, block: int, title: str) -> Figure:
    """A cell per token, with gaps between blocks. The first `offset` cells are the prompt's."""
    columns = max(block, COLUMNS // block * block)
    rows, widest = -(-(offset + len(texts)) // columns), max(map(len, texts))
    size = columns * max(0.55, 0.08 * widest) + 1.5, 0.55 * rows + 0.8
    figure = Figure(size, layout="constrained")
    axes, colours = (
        figure.add_subplot(),
        ScalarMappable(Normalize(1, max(steps)), colormaps["viridis"]),
    )
    for place, (text, step) in enumerate(zip(texts, steps, strict=True), offset):
        y, column = divmod(place, columns)
        x, shade = column + 0.25 * (column // block), (step - 1) / max(1, max(steps) - 1)
        ink = "black" if shade > 0.6 else "white"
        axes.add_patch(Rectangle((x, y), 0.96, 0.92, color=colours.cmap(shade)))
        style: dict[str, Any] = {"ha": "center", "va": "center", "color": ink, "parse_math": False}
        axes.text(x + 0.48, y + 0.33, text, fontsize=9, **style)
        axes.text(x + 0.48, y + 0.72, str(step), fontsize=7, **style)
    axes.set(xlim=(0, columns + 0.25 * (columns // block - 1)), ylim=(rows, 0))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()
    figure.colorbar(colours, ax=axes, label="step", ticks=MaxNLocator(5, integer=True), pad=0.02)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("output", help="a picture's file, such as steps.png")
    parser.add_argument("--url", default="http://localhost:30000")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--block", type=int, default=4, help="the server's block length")
    parser.add_argument("--keys", type=json.loads, default={}, metavar="JSON", help="custom_params")
    parser.add_argument("--label", help="the model's name in the title (default: the server's)")
    args = parser.parse_args(arguments)

    keys = args.keys | {"return_unmask_steps": True, "block_length": args.block}
    sampling = {
        "max_new_tokens": args.tokens,
        "temperature": args.temperature,
        "custom_params": keys,
    }
    body = {"text": args.prompt, "sampling_params": sampling}
    with httpx.Client(base_url=args.url, timeout=None) as client:
        reply = client.post(
            "/generate", json=body | {"return_logprob": True, "return_text_in_logprobs": True}
        )
        if not reply.is_success:
            raise SystemExit(reply.text)
        label = args.label or client.get("/model_info").json()["model_path"]
    meta = reply.json()["meta_info"]
    texts = [repr(text)[1:-1] for _, _, text in meta["output_token_logprobs"]]
    title = f"{label}: {keys.get('remasking_strategy', 'low_confidence_dynamic')}"
    offset = meta["prompt_tokens"] % args.block
    draw(texts, meta["first_unmask_steps"], offset, args.block, title).savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
