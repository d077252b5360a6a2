"""`sglang-ext eval`: lm-evaluation-harness's own command, with our model registered."""

import argparse
import os
import sys
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


def add_command(commands: Any) -> None:
    # No argument can begin with this prefix, so every flag is left to lm-eval, --help included.
    parser = commands.add_parser(
        "eval", help="run lm-evaluation-harness", add_help=False, prefix_chars="\0"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if find_spec("lm_eval") is None:
        raise RuntimeError(
            'eval needs lm-evaluation-harness: run `pip install ".[eval]"` in a clone of sglang-ext'
        )
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.config.evaluate_config import EvaluatorConfig

    import sglang_ext.evaluation.model  # noqa: F401

    def without_key(flags: argparse.Namespace, parse: Any = EvaluatorConfig.from_cli) -> Any:
        """lm-eval prints and saves a model's arguments, so the key goes by the environment."""
        config = parse(flags)
        if config.model == "sglang-ext" and "api_key" in config.model_args:
            os.environ["SGLANG_API_KEY"] = str(config.model_args.pop("api_key") or "")
            config.metadata.pop("api_key", None)
        return config

    with (
        patch.object(sys, "argv", ["sglang-ext eval", *with_our_model(args.arguments)]),
        patch.object(EvaluatorConfig, "from_cli", without_key),
        patch.dict(os.environ),
    ):
        cli_evaluate()


def with_our_model(arguments: list[str]) -> list[str]:
    """Return the arguments with our model, unless a later --model or a configuration chooses."""
    flags = arguments[1:] if arguments[:1] == ["run"] else arguments
    if not flags or not flags[0].startswith("-"):
        return arguments
    if any(flag.startswith(("--config", "-C")) for flag in flags):
        return ["run", *flags]
    return ["run", "--model", "sglang-ext", *flags]
