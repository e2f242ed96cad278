"""What the NVIDIA driver says about this machine, and which libraries that allows."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

from fewbits._errors import BackendError

_DRIVER_FILE = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DECLARATIONS = """
int cuInit(unsigned flags);
int cuGetErrorName(int status, const char** name);
int cuDriverGetVersion(int* version);
int cuDeviceGetCount(int* count);
int cuDeviceGet(int* device, int ordinal);
int cuDeviceGetName(char* name, int length, int device);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuDeviceTotalMem_v2(size_t* bytes, int device);
int cuPointerGetAttribute(void* value, int attribute, unsigned long long address);
"""
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_POINTER_DEVICE_ORDINAL = 9
# Jetson and DRIVE chips share no machine code with the other GPUs of their major version.
_TEGRA = (53, 62, 72, 87, 101)


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    memory: int

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}"


class Driver(NamedTuple):
    version: tuple[int, int]  # the newest toolkit that it fully supports
    gpus: list[Gpu]


@functools.cache
def _open() -> tuple[Any, Any]:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    try:
        return ffi, ffi.dlopen(_DRIVER_FILE)
    except OSError:
        raise BackendError(f"there is no NVIDIA driver ({_DRIVER_FILE} does not load)") from None


def _call(function: str, *arguments: object) -> None:
    ffi, lib = _open()
    try:
        status = getattr(lib, function)(*arguments)
    except AttributeError:
        raise BackendError(f"{_DRIVER_FILE} is not a usable driver: it has no {function}") from None
    if status:
        name = ffi.new("const char**")
        known = lib.cuGetErrorName(status, name) == 0
        text = ffi.string(name[0]).decode() if known else f"error {status}"
        raise BackendError(f"the NVIDIA driver answered {function} with {text}")


def _ask(function: str, *arguments: object, kind: str = "int") -> int:
    answer = _open()[0].new(f"{kind}*")
    _call(function, answer, *arguments)
    return int(answer[0])


def _gpu(ordinal: int) -> Gpu:
    ffi = _open()[0]
    handle = _ask("cuDeviceGet", ordinal)
    name = ffi.new("char[256]")
    _call("cuDeviceGetName", name, len(name), handle)
    major = _ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
    minor = _ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, handle)
    memory = _ask("cuDeviceTotalMem_v2", handle, kind="size_t")
    return Gpu(ffi.string(name).decode(errors="replace"), major * 10 + minor, memory)


@functools.cache
def driver() -> Driver:
    """Starts the driver, but creates no context and takes no GPU memory."""
    _call("cuInit", 0)
    version = _ask("cuDriverGetVersion")
    gpus = [_gpu(ordinal) for ordinal in range(_ask("cuDeviceGetCount"))]
    return Driver((version // 1000, version % 1000 // 10), gpus)


def ordinal_of(address: int) -> int:
    """The GPU that an address belongs to."""
    driver()
    return _ask("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address)


def multiplies_only_float16(ordinal: int) -> bool:
    """Whether the GPU has tensor cores, but none for bfloat16."""
    return 70 <= driver().gpus[ordinal].capability < 80


def _machine_code_fits(code: str, capability: int) -> bool:
    built = int(code.rstrip("af"))
    if code.endswith("a") or built in _TEGRA or capability in _TEGRA:
        return built == capability
    return built // 10 == capability // 10 and built <= capability


def require_fit(description: dict[str, Any], ordinal: int) -> None:
    """Raises a BackendError with the reason unless the described library can run on this GPU."""
    version, gpus = driver()
    if ordinal >= len(gpus):
        raise BackendError(f"there is no GPU {ordinal}: the driver shows {len(gpus)}")
    gpu = gpus[ordinal]
    toolkit = tuple(map(int, description["toolkit"].split(".")))
    supported = "the driver supports CUDA {}.{}".format(*version)
    # Machine code needs only a driver of its major version; PTX needs the minor version too.
    if toolkit[0] > version[0]:
        raise BackendError(f"it needs a driver for CUDA {toolkit[0]}, but {supported}")
    if any(_machine_code_fits(code, gpu.capability) for code in description["machine_code"]):
        return
    lacking = f"it has no machine code for {gpu.name} ({gpu.architecture})"
    if not any(int(code) <= gpu.capability for code in description["ptx"]):
        built = ", ".join(f"sm_{code}" for code in description["machine_code"]) or "newer GPUs"
        raise BackendError(f"{lacking}, only for {built}")
    if toolkit > version:
        raise BackendError(
            f"{lacking}, its PTX needs CUDA {description['toolkit']}, and {supported}"
        )
