"""GPU memory and streams, for arrays that no framework holds."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence

from fewbits._loader import Backend

MOST_FETCHED = 1024  # experts of a stack
LOAN_TAGS = 64


class Allocation:
    """Device memory, or pinned host memory, that is freed with this object."""

    def __init__(self, backend: Backend, nbytes: int, *, pinned: bool = False) -> None:
        lib = backend.lib
        kind = lib.FB_PINNED_MEMORY if pinned else lib.FB_DEVICE_MEMORY
        address = backend.ffi.new("uintptr_t*")
        backend.check(lib.fb_allocate(address, min(nbytes, 2**63 - 1), kind, backend.target))
        self.address: int = address[0]
        # At exit the driver reclaims everything, and may already be shutting down.
        weakref.finalize(self, _free, backend, self.address, kind, os.getpid()).atexit = False


def _free(backend: Backend, address: int, kind: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use its parent's GPU context
        backend.lib.fb_free(address, kind, backend.target)


def copy(backend: Backend, to: int, source: int, nbytes: int, stream: int) -> None:
    backend.check(backend.lib.fb_copy(to, source, nbytes, backend.target, stream))


def zero(backend: Backend, address: int, nbytes: int, stream: int) -> None:
    backend.check(backend.lib.fb_zero(address, nbytes, backend.target, stream))


def synchronize(backend: Backend, stream: int) -> None:
    backend.check(backend.lib.fb_synchronize(backend.target, stream))


def stream_wait(backend: Backend, earlier: int, stream: int) -> None:
    """Later work on `stream` waits for the work now queued on `earlier`."""
    backend.check(backend.lib.fb_stream_wait(earlier, backend.target, stream))


def record_event(backend: Backend, stream: int) -> int:
    """Marks the work now queued. 0 if the stream is being captured."""
    event = backend.ffi.new("uintptr_t*")
    backend.check(backend.lib.fb_record_event(event, backend.target, stream))
    return int(event[0])


def retire_event(backend: Backend, event: int, stream: int) -> bool:
    """Whether its work is done, in which case the event is gone."""
    handle = backend.ffi.new("uintptr_t*", event)
    backend.check(backend.lib.fb_retire_event(handle, backend.target, stream))
    return not handle[0]


def fetch(
    backend: Backend, parts: Sequence[tuple[int, int, int, int]], stream: int, **fields: int
) -> None:
    """`parts` are fb_fetched_parts, and `fields` the rest of an fb_fetching."""
    struct = backend.ffi.new("fb_fetching*", {"part_count": len(parts), "parts": parts, **fields})
    backend.check(backend.lib.fb_fetch(struct, backend.target, stream))


def read(backend: Backend, address: int, nbytes: int, sink: int, stream: int) -> None:
    """Only reads the bytes: the floor of a benchmark."""
    backend.check(backend.lib.fb_read(address, nbytes, sink, backend.target, stream))
