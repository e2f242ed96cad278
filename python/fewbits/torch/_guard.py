"""Lets threads call a layer while others move, reload or quantize it."""

from __future__ import annotations

import threading
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling


class Guard:
    """A sequence lock. A change happens in `with guard`; a call that one overlaps is made again."""

    __slots__ = ("depth", "lock", "stamp")

    def __init__(self) -> None:
        self.lock, self.depth = threading.RLock(), 0
        self.stamp: object = object()  # None during a change, and new after it

    def __enter__(self) -> None:
        self.lock.acquire()
        self.depth, self.stamp = self.depth + 1, None

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.stamp = object()
        self.lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()


class Guarded(Protocol):
    _guard: Guard

    def _compute(self, x: Tensor, /) -> Tensor: ...


def undisturbed(self: Guarded, x: Tensor) -> Tensor:
    """`self._compute(x)`, from one version of the weight that `self._guard` guards."""
    if is_dynamo_compiling():
        return self._compute(x)
    guard = self._guard
    stamp = guard.stamp
    if stamp is not None:
        try:
            y = self._compute(x)
            if guard.stamp is stamp:
                return y
        except Exception:
            if guard.stamp is stamp:
                raise
    with guard.lock:
        return self._compute(x)
