"""Loads the native libraries and decides which one runs where."""

from __future__ import annotations

from typing import NamedTuple

from fewbits import _checks, _devices
from fewbits._errors import BackendError
from fewbits._loader import candidates
from fewbits._loader.library import Backend
from fewbits._loader.selection import MAX_THREADS, backend_for, override, state

__all__ = ["Backend", "backend_for", "backends", "override", "set_num_threads", "state"]


class BackendInfo(NamedTuple):
    name: str
    available: bool
    reason: str  # why not; empty if available


def backends() -> list[BackendInfo]:
    """Every backend, best first within its family: its name, whether it can run, and if not, why.

    Each name is a valid value of FEWBITS_BACKEND, which has no effect on this list.
    """
    return [BackendInfo(c.name, c.backend is not None, c.reason) for c in candidates.everything()]


def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU backend uses, in place of FEWBITS_NUM_THREADS.

    0 restores the default: as many as the process's CPU affinity and cgroup quota allow.
    """
    n = _checks.integer("set_num_threads: n", n, 0, MAX_THREADS)
    found = list(candidates.for_device(_devices.CPU))
    backend = found[-1].backend
    if backend is None:
        raise BackendError(f"set_num_threads: the CPU library cannot run: {found[-1].reason}")
    backend.check(backend.lib.fb_set_num_threads(n))
    state.threads_are_set = True
    state.epoch = object()
