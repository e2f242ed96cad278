"""What the HIP runtime says about this machine, and which libraries that allows."""

from __future__ import annotations

import functools
import os
from typing import Any, NamedTuple

from fewbits._errors import BackendError
from fewbits._loader import library, runtimes

RUNTIME = runtimes.Runtime(
    "HIP",
    "amdhip64",
    wheels=("torch/lib", "_rocm_sdk_core/lib"),
    variables=("ROCM_PATH", "ROCM_HOME", "HIP_PATH"),
    system=("/opt/rocm/lib",),
)

_KERNEL_DRIVERS = ("/dev/kfd", "/dev/dxg")  # the second is WSL's
_FIRST_TO_DECOMPRESS = (6, 2)
_DECLARATIONS = """
const char* hipGetErrorName(int status);
int hipRuntimeGetVersion(int* version);
int hipGetDeviceCount(int* count);
int hipDeviceTotalMem(size_t* bytes, int device);
int hipGetDeviceProperties(char* properties, int device);
int hipGetDevicePropertiesR0600(char* properties, int device);
"""
# hipDeviceProp_t starts with the name. ROCm 6 moved gcnArchName, and renamed the function with it.
_PROPERTIES_BYTES = 4096
_PROPERTIES_5 = ("hipGetDeviceProperties", 396)
_PROPERTIES_6 = ("hipGetDevicePropertiesR0600", 1160)


class Gpu(NamedTuple):
    name: str
    architecture: str  # "gfx942"
    memory: int


class Driver(NamedTuple):
    version: tuple[int, int]
    gpus: list[Gpu]


def _load(*majors: int) -> str:
    # The runtime is large and starts threads, so it stays out where there can be no AMD GPU.
    if not any(map(os.path.exists, _KERNEL_DRIVERS)):
        raise BackendError(f"there is no AMD GPU driver ({_KERNEL_DRIVERS[0]} does not exist)")
    return runtimes.load(RUNTIME, *majors)


@functools.cache
def _open() -> tuple[Any, Any]:
    import cffi

    majors = dict.fromkeys(file.version[0] for file in library.installed("rocm") if file.version)
    if not majors:
        raise BackendError("no rocm library is installed")
    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi, ffi.dlopen(_load(*majors))


def _ask(function: str, kind: str, *arguments: int) -> Any:
    ffi, lib = _open()
    answer = ffi.new(kind)
    try:
        status = getattr(lib, function)(answer, *arguments)
    except AttributeError:
        raise BackendError(f"the HIP runtime is not usable: it has no {function}") from None
    if status:
        name = ffi.string(lib.hipGetErrorName(status)).decode(errors="replace")
        raise BackendError(f"the HIP runtime answered {function} with {name}")
    return answer


def _gpu(ordinal: int, major: int) -> Gpu:
    ffi = _open()[0]
    function, offset = _PROPERTIES_6 if major >= 6 else _PROPERTIES_5
    properties = _ask(function, f"char[{_PROPERTIES_BYTES}]", ordinal)
    name, target = (ffi.string(properties + at).decode(errors="replace") for at in (0, offset))
    # Features follow, as in gfx90a:sramecc+:xnack-. The libraries run with either setting.
    architecture = target.partition(":")[0]
    return Gpu(name, architecture, _ask("hipDeviceTotalMem", "size_t*", ordinal)[0])


@functools.cache
def driver() -> Driver:
    major, minor = divmod(_ask("hipRuntimeGetVersion", "int*")[0] // 100_000, 100)
    count = _ask("hipGetDeviceCount", "int*")[0]
    return Driver((major, minor), [_gpu(ordinal, major) for ordinal in range(count)])


def prepare(file: library.LibraryFile) -> None:
    """Loads the runtime that this library links to, or raises a BackendError."""
    _open()  # the search order picks the runtime, and the runtime picks the library
    _load(*file.version[:1])


def require_fit(description: dict[str, Any], ordinal: int) -> None:
    """Raises a BackendError with the reason unless the described library can run on this GPU."""
    version, gpus = driver()
    if version < _FIRST_TO_DECOMPRESS <= tuple(map(int, description["toolkit"].split("."))):
        raise BackendError(
            "its code is compressed, which needs HIP 6.2, but the runtime is {}.{}: update ROCm, "
            "or build fewbits from source with this one".format(*version)
        )
    if ordinal >= len(gpus):
        raise BackendError(f"there is no GPU {ordinal}: the HIP runtime shows {len(gpus)}")
    gpu, built = gpus[ordinal], description["machine_code"]
    if gpu.architecture not in built:
        raise BackendError(
            f"it has no machine code for {gpu.name} ({gpu.architecture}), "
            f"only for {', '.join(built)}"
        )
