"""One module per seam of SGLang. Each target is hooked once, and `plugin.py` lists them all."""

from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]
