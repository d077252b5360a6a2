"""A cheaper Triton launch, for kernels that run on every decoding step."""

from collections.abc import Callable, Hashable
from typing import Any

_launchers: dict[tuple[int, Hashable], Callable[[int, tuple[Any, ...]], None]] = {}


def launch(kernel: Any, variant: Hashable, programs: int, *arguments: Any) -> None:
    """`kernel[(programs,)](*arguments)`, without Triton's look at every argument.

    That look takes longer than these kernels do. In its place, `variant` must tell apart all that
    Triton specialises on: the device, types, constants, Nones and alignments.
    """
    if (launcher := _launchers.get((id(kernel), variant))) is not None:
        launcher(programs, arguments)
    elif (compiled := kernel[(programs,)](*arguments)) is not None:  # the interpreter gives None
        _launchers[id(kernel), variant] = _launcher(compiled)


def _launcher(compiled: Any) -> Callable[[int, tuple[Any, ...]], None]:
    from triton.runtime import driver

    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    device, stream_of = driver.active.get_current_device(), driver.active.get_current_stream
    # The Nones stand for the hooks of Triton's own profiler.
    return lambda programs, arguments: run(
        programs, 1, 1, stream_of(device), function, metadata, None, None, None, *arguments
    )
