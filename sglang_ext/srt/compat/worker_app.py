"""The app of SGLang's extra HTTP workers (`--tokenizer-worker-num`), with plugins loaded."""

from sglang.srt.entrypoints.http_server import app
from sglang.srt.plugins import load_plugins

load_plugins()

__all__ = ["app"]
