"""A cheaper Triton launch, for kernels that run on every decoding step."""

from collections.abc import Hashable
from typing import Any

_compiled: dict[tuple[int, Hashable], Any] = {}


def launch(kernel: Any, variant: Hashable, programs: int, *arguments: Any) -> None:
    """`kernel[(programs,)](*arguments)`, without Triton's look at every argument.

    That look takes longer than these kernels do. In its place, `variant` must tell apart all that
    Triton specialises on: the device, types, constants, Nones and alignments.
    """
    if (compiled := _compiled.get((id(kernel), variant))) is not None:
        compiled[(programs, 1, 1)](*arguments)
    else:  # Triton's interpreter compiles nothing, and returns None.
        _compiled[id(kernel), variant] = kernel[(programs,)](*arguments)
