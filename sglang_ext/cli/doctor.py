"""`sglang-ext doctor`: what is installed and hooked, and how a model or a server will score."""

import argparse
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from sglang_ext import plugin
from sglang_ext.cli.engine import add_flags, started
from sglang_ext.client import score
from sglang_ext.client.client import Client
from sglang_ext.srt import compat

_PACKAGES = "sglang-ext", "sglang", "torch", "triton", "flashinfer-python", "sglang-kernel"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check an install or a server", description=__doc__)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--model", metavar="NAME", help="load this model, and report its head")
    target.add_argument("--url", help="report on a running server instead")
    add_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.url:
        _server(args.url, args.api_key)
        return
    for package in _PACKAGES:
        try:
            print(f"{package}: {version(package)}")
        except PackageNotFoundError:
            print(f"{package}: not installed")
    _hooks()
    if args.model is None:
        print("head: give --model or --url")
        return
    with started(args.model, args.verbose) as engine:
        info = Client(engine).server_info()
    _features(info)


def _hooks() -> None:
    compat.require()
    import torch
    from sglang.srt.platforms import current_platform
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang_ext.srt.compat.api import FEATURE_HOOKS

    gpu = torch.cuda.is_available()
    print(f"device: {torch.cuda.get_device_name() if gpu else current_platform.device_type}")
    print(f"hooks applied: {len(plugin.applied)}")
    for target in plugin.applied:
        print(f"  sglang.{target}")
    if not plugin.served_hooks(FEATURE_HOOKS).keys() <= set(plugin.applied):
        raise RuntimeError("the features are off: check SGLANG_EXT_DISABLE and SGLANG_PLUGINS")


def _server(url: str, api_key: str | None) -> None:
    refusal = None
    try:
        score(url, [{"context": [0], "continuation": [0]}], api_key=api_key, timeout=60, retries=0)
    except ValueError as error:
        refusal = error
    print(f"{url} has the plugin" + (f", and refuses scoring: {refusal}" if refusal else ""))
    with suppress(ValueError):  # an embedding server refuses this call too
        _features(Client(url, api_key, retries=0).server_info())


def _features(info: dict[str, Any]) -> None:
    for name, value in info["features"].items():
        print(f"{name}: {value}")
