"""Loads the native libraries and decides which one runs where."""

from __future__ import annotations

import contextlib
import dataclasses

from fewbits import _checks, _devices
from fewbits._errors import BackendError
from fewbits._loader import candidates
from fewbits._loader.library import Backend
from fewbits._loader.selection import MAX_THREADS, backend_for, override, state

__all__ = [
    "Backend",
    "backend_for",
    "backends",
    "cpu_backend",
    "override",
    "set_num_threads",
    "state",
]


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    name: str  # a valid value of FEWBITS_BACKEND
    available: bool
    reason: str  # why not; empty if available
    chosen_for: tuple[str, ...]  # the devices whose arrays it computes on


def backends() -> list[BackendInfo]:
    """Lists every backend, best first within its family.

    Returns:
        For each, its `name`, whether it is `available`, the `reason` if not, and the devices that
        it is `chosen_for`.

    Examples:
        >>> any("cpu" in backend.chosen_for for backend in fb.backends())
        True
    """
    chosen: dict[str, tuple[str, ...]] = {}
    gpus = (device for family in candidates.DRIVERS for device in candidates.gpu_devices(family))
    for device in (_devices.CPU, *gpus):
        with contextlib.suppress(BackendError):
            name = backend_for(device).name
            chosen[name] = (*chosen.get(name, ()), device)
    return [
        BackendInfo(found.name, found.backend is not None, found.reason, chosen.get(found.name, ()))
        for found in candidates.everything()
    ]


def cpu_backend(caller: str) -> Backend:
    """For work that only the CPU library does, even if FEWBITS_BACKEND names only a GPU."""
    with contextlib.suppress(BackendError):
        if (chosen := backend_for(_devices.CPU)).device == _devices.CPU:
            return chosen
    found = list(candidates.for_device(_devices.CPU))
    if backend := next((each.backend for each in found if each.backend), None):
        return backend
    raise BackendError(f"{caller}: the CPU library cannot run: {found[-1].reason}")


def set_num_threads(n: int) -> None:
    """Sets how many threads the CPU backend uses, in place of FEWBITS_NUM_THREADS.

    Args:
        n: 0 restores the default: as many as the process's CPU affinity and cgroup quota allow.

    Raises:
        TypeError: `n` is not an integer.
        ValueError: It is negative, or too large.
        BackendError: The CPU library cannot run.

    Examples:
        >>> fb.set_num_threads(2)
    """
    n = _checks.integer("set_num_threads: n", n, 0, MAX_THREADS)
    backend = cpu_backend("set_num_threads")
    backend.check(backend.lib.fb_set_num_threads(n))
    state.threads_are_set = True
    state.epoch = object()
