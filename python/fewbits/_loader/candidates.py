"""Every backend that could serve a device, best first, each with the reason if it cannot."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from fewbits import _devices
from fewbits._errors import BackendError
from fewbits._loader import cuda, library, rocm, xpu
from fewbits._loader.library import Backend

# The module that knows each GPU family's driver. It supplies driver() and require_fit(), and
# prepare() if its libraries need a runtime to be loaded first.
DRIVERS: dict[str, ModuleType] = {"cuda": cuda, "rocm": rocm, "xpu": xpu}

_HOW_TO_GET = {
    "cpu": "install fewbits with pip, which builds it",
    "cuda": "install a wheel that has one, or install from source with nvcc on PATH",
    "rocm": "install a wheel that has one, or install from source with FEWBITS_ROCM=ON",
    "xpu": "install a wheel that has one, or install from source with FEWBITS_XPU=ON",
}


class Candidate(NamedTuple):
    name: str
    backend: Backend | None
    reason: str = ""
    path: str | None = None


def for_device(device: str) -> Iterator[Candidate]:
    """Opens each library only when the iteration reaches it."""
    family = _devices.family(device)
    files = library.installed(family)
    if not files or (device != _devices.CPU and family not in DRIVERS):
        advice = _HOW_TO_GET.get(family, "this version of fewbits has none")
        yield Candidate(family, None, f"no {family} library is installed: {advice}")
        return
    for file in files:
        try:
            if prepare := getattr(DRIVERS.get(family), "prepare", None):
                prepare(file)
            lib, description = library.open_library(file.path)
            if device != _devices.CPU:
                DRIVERS[family].require_fit(description, _devices.ordinal(device))
        except BackendError as error:
            yield Candidate(file.name, None, str(error), file.path)
            continue
        if device != _devices.CPU:
            backend = Backend(file.name, lib, _devices.ordinal(device), device)
            yield Candidate(file.name, backend, path=file.path)
            continue
        for index, target in reversed(list(enumerate(description["targets"]))):
            name = f"cpu-{target['name']}"
            if target["usable"]:
                yield Candidate(name, Backend(name, lib, index, device), path=file.path)
            else:
                yield Candidate(name, None, target["reason"], file.path)


def gpu_devices(family: str) -> list[str]:
    """The family's devices; none if its driver is missing or does not start."""
    try:
        count = len(DRIVERS[family].driver().gpus) if family in DRIVERS else 0
    except BackendError:
        count = 0
    return [f"{family}:{ordinal}" for ordinal in range(count)]


def everything() -> list[Candidate]:
    """One entry per backend. A GPU library counts as usable if it can run on any GPU."""
    found = {candidate.name: candidate for candidate in for_device(_devices.CPU)}
    for family in DRIVERS:
        for device in gpu_devices(family) or [f"{family}:0"]:
            for candidate in for_device(device):
                if (
                    found.setdefault(candidate.name, candidate).backend is None
                    and candidate.backend
                ):
                    found[candidate.name] = candidate
    return list(found.values())
