"""What the SYCL runtime says about this machine. It has no C API, so our own library asks it."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from fewbits._errors import BackendError
from fewbits._loader import library, runtimes, windows

# pip's wheels put it two folders above site-packages. oneAPI's setvars.sh sets CMPLR_ROOT.
RUNTIME = runtimes.Runtime(
    "SYCL",
    "sycl",
    wheels=("../..",),
    variables=("CMPLR_ROOT",),
    system=("/opt/intel/oneapi/compiler/latest/lib",),
)

# As in native/xpu/device.hpp.
_DECLARATIONS = """
typedef struct { char name[256]; int64_t memory; int32_t position, is_gpu; } fb_xpu_device;
int fb_xpu_device_count(int32_t* count);
int fb_xpu_describe_device(int32_t target, fb_xpu_device* description);
const char* fb_last_error(void);
"""


class Gpu(NamedTuple):
    name: str
    architecture: str  # "SYCL GPU" or "SYCL CPU": the driver compiles the kernels for either
    memory: int
    position: int  # among all SYCL devices, which is how DLPack and dpctl number them


class Driver(NamedTuple):
    version: tuple[int, ...]  # of the runtime
    gpus: list[Gpu]


def _load(*majors: int) -> int | None:
    if sys.platform == "win32":
        return windows.load_sycl(*majors)
    return runtimes.major_of(RUNTIME, runtimes.load(RUNTIME, *majors))


@functools.cache
def _open() -> library.LibraryFile:
    """The library for the runtime that is in the process, or else first in the search order."""
    files = [file for file in library.installed("xpu") if file.version]
    if not files:
        raise BackendError("no xpu library is installed")
    major = _load(*dict.fromkeys(file.version[0] for file in files))
    file = next(file for file in files if file.version[0] == major)
    library.open_library(file.path)
    return file


@functools.cache
def driver() -> Driver:
    """Starts the runtime, but makes no queue and takes no device memory."""
    import cffi

    file = _open()
    ffi: Any = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    lib = ffi.dlopen(file.path)

    def ask(function: str, kind: str, *arguments: int) -> Any:
        answer = ffi.new(f"{kind}*")
        if getattr(lib, function)(*arguments, answer):
            text = ffi.string(lib.fb_last_error()).decode(errors="replace")
            raise BackendError(f"the SYCL runtime failed while {text}")
        return answer

    def gpu(target: int) -> Gpu:
        found = ask("fb_xpu_describe_device", "fb_xpu_device", target)
        name = ffi.string(found.name).decode(errors="replace").strip()
        return Gpu(name, "SYCL GPU" if found.is_gpu else "SYCL CPU", found.memory, found.position)

    return Driver(file.version, list(map(gpu, range(ask("fb_xpu_device_count", "int32_t")[0]))))


def prepare(file: library.LibraryFile) -> None:
    """Raises a BackendError unless this library links to the process's one runtime."""
    _open()
    _load(*file.version[:1])


def require_fit(description: dict[str, Any], ordinal: int) -> None:
    """Raises a BackendError unless there is such a device. Every library can run on any."""
    count = len(driver().gpus)
    if ordinal >= count:
        raise BackendError(f"there is no device {ordinal}: the SYCL runtime shows {count} usable")


def ordinal_at(position: int) -> int:
    """Our number for the device that DLPack and dpctl call `position`."""
    for ordinal, gpu in enumerate(driver().gpus):
        if gpu.position == position:
            return ordinal
    raise BackendError(
        f"SYCL device {position} cannot be used: `fewbits info` lists those that can"
    )
