"""Lets threads call a layer while others move, reload or quantize it."""

from __future__ import annotations

import threading
import time
from threading import get_ident
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling

_POLL_SECONDS = 1e-4


class Guard:
    """A readers-writer lock whose readers pay one append. A change happens in `with guard`."""

    __slots__ = ("callers", "lock", "suspended")

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.callers: list[int] = []  # the threads that are computing
        self.suspended: list[int] = []  # for each open change, the calls of its own thread

    def __enter__(self) -> None:
        # A call may quantize its layer. It steps aside, or two that did would wait for each other.
        own = self.callers.count(get_ident())
        for _ in range(own):
            self.callers.remove(get_ident())
        try:
            self.lock.acquire()
        except BaseException:  # an interrupt
            self.callers.extend([get_ident()] * own)
            raise
        self.suspended.append(own)
        try:
            while self.callers:
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.callers.extend([get_ident()] * self.suspended.pop())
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
    guard, thread = self._guard, get_ident()
    callers = guard.callers
    callers.append(thread)
    try:
        if not guard.suspended:
            return self._compute(x)
    finally:
        callers.remove(thread)
    with guard.lock:
        return self._compute(x)
