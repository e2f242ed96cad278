"""DLPack capsules, read and made. The structs are those of dlpack.h, version 1."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from fewbits import _devices
from fewbits._dtypes import DType, Shape, is_bfloat16, named
from fewbits._loader import xpu

VERSION = (1, 0)

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "rocm": 10, "xpu": 14}
# Pinned memory counts as the host's, and managed memory as its GPU's.
_FAMILIES = {code: name for name, code in _DEVICE_TYPES.items()} | {3: "cpu", 11: "cpu", 13: "cuda"}
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_CODES = {kind: code for code, kind in _KINDS.items()}
_BFLOAT = 4
_READ_ONLY, _IS_COPY = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _python_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_capsule_is = _python_function("PyCapsule_IsValid", ctypes.c_int)
_capsule_pointer = _python_function("PyCapsule_GetPointer", ctypes.c_void_p)


class View(NamedTuple):
    """Another library's array."""

    owner: object  # keeps the memory alive
    address: int
    shape: Shape
    dtype: DType
    device: str
    strides: Shape | None  # in bytes
    writable: bool


class _Exposed:
    def __init__(self, view: View) -> None:
        self._owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
            "data": (view.address, not view.writable),
        }


def as_numpy(view: View) -> np.ndarray[Any, Any]:
    """Its elements can be touched only if the view is on the host."""
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    return np.asarray(_Exposed(view)).view(view.dtype)


def device_name(label: str, kind: int, ordinal: int) -> str:
    if kind not in _FAMILIES:
        raise ValueError(f"{label} is on DLPack device type {int(kind)}, which has no backend")
    if _FAMILIES[kind] == "xpu":
        ordinal = xpu.ordinal_at(ordinal)
    return _devices.CPU if _FAMILIES[kind] == _devices.CPU else f"{_FAMILIES[kind]}:{ordinal}"


def device_code(device: str) -> tuple[int, int]:
    family, ordinal = _devices.family(device), _devices.ordinal(device)
    if family == "xpu":
        ordinal = xpu.driver().gpus[ordinal].position
    return _DEVICE_TYPES[family], ordinal


def _open(label: str, capsule: object) -> tuple[_Tensor, int]:
    if _capsule_is(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if managed.major != VERSION[0]:
            raise TypeError(f"{label} speaks DLPack {managed.major}, not {VERSION[0]}")
        return managed.tensor, managed.flags
    if _capsule_is(capsule, b"dltensor"):
        return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), 0
    raise TypeError(f"{label} has a __dlpack__ that does not return a fresh DLPack capsule")


def _dtype(label: str, tensor: _Tensor) -> DType:
    if (tensor.code, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return named("bfloat16")
    if tensor.code in _KINDS and tensor.bits in (8, 16, 32, 64) and tensor.lanes == 1:
        return np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    raise TypeError(f"{label} has the unknown DLPack type {tensor.code} of {tensor.bits} bits")


def read(label: str, capsule: object) -> View:
    """The capsule stays unconsumed, so that its own destructor hands the memory back."""
    tensor, flags = _open(label, capsule)
    dtype = _dtype(label, tensor)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    strides = None
    if tensor.strides:
        strides = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim))
    device = device_name(label, tensor.device_type, tensor.device_id)
    writable = not flags & (_READ_ONLY | _IS_COPY)
    return View(capsule, tensor.data + tensor.byte_offset, shape, dtype, device, strides, writable)


def write(view: View, max_version: tuple[int, int] | None) -> object:
    """NumPy makes the capsule, as its deleter is safe on any thread and at exit. Then the
    device and the type are put right."""
    code = _BFLOAT if is_bfloat16(view.dtype) else _CODES.get(view.dtype.kind)
    if code is None or view.dtype.itemsize > 8 or view.dtype.name.startswith("float8"):
        raise BufferError(f"{view.dtype} cannot be exported through DLPack")
    carrier = as_numpy(view).view(f"u{view.dtype.itemsize}")
    try:
        capsule = carrier.__dlpack__(max_version=max_version)
    except TypeError:  # before NumPy 2.1
        capsule = carrier.__dlpack__()
    tensor, _ = _open("the array", capsule)
    tensor.data, tensor.byte_offset = view.address if carrier.size else 0, 0
    tensor.device_type, tensor.device_id = device_code(view.device)
    tensor.code = code
    return capsule
