"""The Engine of a command that is given a model."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def started(model: str) -> Iterator[Any]:
    """Its processes print to standard error, since standard output may carry results."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        print(f"Loading {model}", file=sys.stderr)
        import sglang

        engine = sglang.Engine(model_path=model)
        try:
            yield engine
        finally:
            engine.shutdown()
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
