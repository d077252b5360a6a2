"""One module per seam of SGLang. Each target is hooked once, and `srt.compat` lists them all.

`tokenizer/` and `scheduler/` are named after their process. `launch` runs as a server starts.
"""

from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]
