"""For tests and benchmarks: forcing a row of the kernel table, and seeing which was chosen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fewbits import _loader
from fewbits._calls.products import Plan


class Forcing:
    """The row that products must use, if any, and the plans that were made meanwhile."""

    current: Forcing | None = None

    def __init__(self, kernel: str | None) -> None:
        self.kernel = kernel
        self.plans: list[Plan] = []


@contextlib.contextmanager
def force_kernel(kernel: str | None) -> Iterator[Forcing]:
    """Every product uses this row, or raises UnsupportedError.

    None only records what is chosen.
    """
    before, forcing = Forcing.current, Forcing(kernel)
    Forcing.current, _loader.state.epoch = forcing, object()
    try:
        yield forcing
    finally:
        Forcing.current, _loader.state.epoch = before, object()
