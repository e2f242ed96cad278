"""Lets threads call a layer while others move, reload or quantize it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling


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


def undisturbed(owner: Any, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """compute(x), from one version of the weight that `owner._guard` guards."""
    if is_compiling():
        return compute(x)
    guard = owner._guard
    stamp = guard.stamp
    if stamp is not None:
        try:
            y = compute(x)
            if guard.stamp is stamp:
                return y
        except Exception:
            if guard.stamp is stamp:
                raise
    with guard.lock:
        return compute(x)
