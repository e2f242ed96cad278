"""Keeps arrays alive while work that uses them is queued on a stream that their library ignores."""

from __future__ import annotations

import threading

from fewbits._calls import memory
from fewbits._loader import Backend

_held: list[tuple[Backend, int, object]] = []  # with the event that ends each one's use
_lock = threading.Lock()


def hold(backend: Backend, stream: int, arrays: object) -> None:
    """Until `release` finds that the stream has run all that is now queued on it."""
    # A graph's arrays are its owner's to keep, as with any captured operation.
    if event := memory.record_event(backend, stream):
        with _lock:
            _held.append((backend, event, arrays))


def release(backend: Backend, stream: int) -> None:
    """Drops what is no longer in use. It never waits. `stream` is that of the calling operation."""
    if _held:
        with _lock:
            before = list(_held)  # freed only after the lock, as a finalizer may call back
            _held[:] = [
                each
                for each in before
                if each[0] is not backend or not memory.retire_event(backend, each[1], stream)
            ]
