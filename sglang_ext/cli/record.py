"""The record of a run: what scored its results, and how."""

import argparse
import os
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

Record = dict[str, Any]

_OPTIONS = (
    "top_k", "candidate_ids", "entropy", "ranks", "input_ids", "temperature", "guidance_scale",
    "scored_turns", "stride", "window", "lora_path", "field", "context_field", "score_field",
    "hidden_states",
)  # fmt: skip


def stamp() -> Record:
    """How every record begins."""
    return {"format": 1, "version": version("sglang-ext")}


def new(args: argparse.Namespace, columns: Sequence[str], unrecorded_rows: int) -> Record:
    """`unrecorded_rows` are kept from an output that had no record."""
    return stamp() | {
        "model": None,
        "loaded": _loaded(args),
        "options": _options(args),
        "columns": list(columns),
        "unrecorded_rows": unrecorded_rows,
    }


def check(stored: Record, args: argparse.Namespace) -> None:
    """Refuse a change that shows before any model answers."""
    for flag, value in _options(args).items():
        if (earlier := stored["options"].get(flag, value)) != value:
            raise ValueError(
                f"--resume: the output was scored with another {flag}: {earlier}, and not {value}"
            )
    if stored["loaded"] and _loaded(args) and not args.any_model:
        check_model({"name": stored["loaded"]}, {"name": _loaded(args)})


def check_model(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    for key in (key for key in earlier if key in now and earlier[key] != now[key]):
        what = "model" if key == "name" else f"model {key.replace('_', ' ')}"
        raise RuntimeError(
            f"the earlier results are from another {what}: {earlier[key]}, and not {now[key]}; "
            "--any-model allows that"
        )


def _options(args: argparse.Namespace) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": getattr(args, name) for name in _OPTIONS}


def _loaded(args: argparse.Namespace) -> str | None:
    if args.url:
        return None
    return os.path.realpath(args.model) if os.path.exists(args.model) else args.model
