"""One module per seam of SGLang. Each target is hooked once, and `srt.compat` lists them all.

`routes`, `request` and `reply` run in the tokenizer manager, `launch` as a server starts, and
the others in the scheduler.
"""

from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]
