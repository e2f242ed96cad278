"""CuPy arrays. This module is imported when the first one arrives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import cupy
import numpy as np

from fewbits import _devices
from fewbits._arrays import runners
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._checks import OwnedStream
from fewbits._dtypes import DType, Shape

_FAMILY = "rocm" if cupy.cuda.runtime.is_hip else "cuda"


def _bits(array: Array) -> Array:
    """As unsigned integers: copying those needs no support for bfloat16."""
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array


class _StreamHandle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class CupyAdapter(Adapter):
    name = "cupy"
    plain_type = cupy.ndarray

    def device(self, array: Array) -> str:
        return f"{_FAMILY}:{array.device.id}"

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def strides(self, array: Array) -> Shape:
        return tuple(array.strides)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        with cupy.cuda.Device(_devices.ordinal(device)):
            return cupy.empty(shape, dtype)

    def copy(self, array: Array, dtype: DType) -> Array:
        with array.device:
            if dtype == array.dtype:
                return _bits(array).copy(order="C").view(dtype)
            return array.astype(dtype, order="C")

    def assign(self, to: Array, source: Array) -> None:
        with to.device:
            _bits(to)[...] = _bits(source)

    def to_numpy(self, array: Array) -> HostArray:
        with array.device:
            return np.asarray(_bits(array).get().view(array.dtype))

    def from_numpy(self, array: HostArray, device: str) -> Array:
        with cupy.cuda.Device(_devices.ordinal(device)):
            return cupy.asarray(_bits(array)).view(array.dtype)

    def serves(self, device: str) -> bool:
        return _devices.family(device) == _FAMILY

    def stream(self, device: str) -> int:
        current = cupy.cuda.get_current_stream(_devices.ordinal(device))
        return OwnedStream(current.ptr, current)

    @contextlib.contextmanager
    def use_stream(self, device: str, stream: int) -> Iterator[None]:
        with cupy.cuda.Device(_devices.ordinal(device)):
            if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14
                wrapped = cupy.cuda.Stream.from_external(_StreamHandle(stream))
            else:
                wrapped = cupy.cuda.ExternalStream(stream)
            with wrapped:
                yield

    def runner(self, x: Array, call: runners.PlannedCall) -> runners.Runner | None:
        return runners.for_cupy(call)


ADAPTER = CupyAdapter()
