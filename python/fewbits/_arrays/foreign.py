"""Arrays of libraries that have no adapter, seen as NumPy arrays or DeviceArrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from fewbits import _checks, _devices
from fewbits._arrays import device_array, dlpack
from fewbits._arrays.adapter import Array
from fewbits._arrays.dlpack import View
from fewbits._calls import memory
from fewbits._loader import backend_for, cuda


def borrow(label: str, array: Any, stream: int) -> Array:
    """A view without a copy. Work queued on `stream` from now on sees the array complete."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        view = _from_dlpack(label, array, stream)
    elif (interface := getattr(array, "__cuda_array_interface__", None)) is not None:
        view = _from_cuda_interface(label, array, interface, stream)
    elif hasattr(array, "__array_interface__") or isinstance(array, memoryview):
        return np.asarray(array)
    elif hasattr(array, "__array__"):
        converted = np.asarray(array).view()
        converted.flags.writeable = False  # it may be a copy
        return converted
    else:
        raise TypeError(f"{label} must be an array, not {type(array).__name__}")
    if not view.address and 0 not in view.shape:
        raise ValueError(f"{label} has a null address")
    if view.device == _devices.CPU:
        return dlpack.as_numpy(view)
    return device_array.wrap(*view[:5], strides=view.strides, writable=view.writable)


def _from_dlpack(label: str, array: Any, stream: int) -> View:
    device = dlpack.device_name(label, *array.__dlpack_device__())
    options = {}
    if _devices.family(device) not in (_devices.CPU, "xpu"):  # DLPack has no number for a queue
        options["stream"] = device_array.exported_stream(device, stream)
    try:
        try:
            capsule = array.__dlpack__(**options, max_version=dlpack.VERSION)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except BufferError as error:
        raise TypeError(f"{label} could not be read through DLPack: {error}") from None
    return dlpack.read(label, capsule)


def _from_cuda_interface(label: str, array: Any, interface: Any, stream: int) -> View:
    try:
        address, read_only = interface["data"]
        address = _checks.integer("data", address or 0, 0, 2**64 - 1)
        shape = tuple(_checks.integer("shape", n, 0, 2**62) for n in interface["shape"])
        dtype = np.dtype(interface["typestr"])
        strides = interface.get("strides")
        if strides is not None:
            strides = tuple(int(step) for step, _ in zip(strides, shape, strict=True))
        if interface.get("mask") is not None or not dtype.isnative or dtype.hasobject:
            raise ValueError("it is masked, big-endian or made of objects")
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"{label} has an unusable __cuda_array_interface__: {error}") from None
    device = f"cuda:{cuda.ordinal_of(address) if address else 0}"
    if interface.get("stream"):
        memory.stream_wait(backend_for(device), interface["stream"], stream)
    return View(array, address, shape, dtype, device, strides, not read_only)
