"""The process that starts the schedulers."""

import sys
from typing import Any

from sglang_ext.srt.compat.api import load_plugins
from sglang_ext.srt.hooks import Original


class _PluginLoader:
    """Whoever unpickles it loads SGLang's plugins, and need not have this one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return load_plugins, ()


def make_ports(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A Ray actor loads no plugins, but it is sent these ports before it makes its scheduler."""
    ports = original(*args, **kwargs)
    if "sglang.srt.ray.engine" in sys.modules:
        ports.ext_loader = _PluginLoader()
    return ports
