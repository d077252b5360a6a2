"""A cheaper Triton launch, for kernels that run on every decoding step."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

_launchers: dict[tuple[int, Hashable], Callable[[int, tuple[Any, ...]], None]] = {}


def launch(kernel: Any, variant: Hashable, programs: int, *arguments: Any, **options: int) -> None:
    """`kernel[(programs,)](*arguments, **options)`, without Triton's look at every argument.

    That look takes longer than these kernels do. In its place, `variant` must tell apart all that
    Triton specialises on: the device, types, constants, Nones and alignments.
    """
    if (launcher := _launchers.get((id(kernel), variant))) is not None:
        launcher(programs, arguments)
    elif (compiled := kernel[(programs,)](*arguments, **options)) is not None:
        _launchers[id(kernel), variant] = _launcher(compiled)  # the interpreter gives None


class Bound:
    """`launch`, with the last arguments fixed. The driver looks up a tensor, but not an address."""

    def __init__(self, kernel: Any, variant: Hashable, programs: int, *last: Any) -> None:
        self.kernel, self.variant, self.programs, self.last = kernel, variant, programs, last
        self.addresses = tuple(x.data_ptr() if isinstance(x, Tensor) else x for x in last)
        self.launcher = _launchers.get((id(kernel), variant))

    def __call__(self, *first: Any) -> None:
        if self.launcher is not None:
            self.launcher(self.programs, first + self.addresses)
        else:
            launch(self.kernel, self.variant, self.programs, *first, *self.last)
            self.launcher = _launchers.get((id(self.kernel), self.variant))


def _launcher(compiled: Any) -> Callable[[int, tuple[Any, ...]], None]:
    from triton.runtime import driver

    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    device, stream_of = driver.active.get_current_device(), driver.active.get_current_stream
    # The Nones stand for the hooks of Triton's own profiler.
    return lambda programs, arguments: run(
        programs, 1, 1, stream_of(device), function, metadata, None, None, None, *arguments
    )
