"""A minimal GPU array, for users who have a driver but no GPU framework."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fewbits import _devices
from fewbits._arrays import dlpack
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._calls import memory
from fewbits._checks import stream_handle
from fewbits._dtypes import UINT8, DType, Shape
from fewbits._loader import backend_for

_stream = contextvars.ContextVar("fewbits_stream", default=0)
_NO_ORDERING = -1  # DLPack's stream for "the consumer sees to that"


def exported_stream(device: str, stream: int) -> int:
    """Both exchange protocols call CUDA's default stream 1, and forbid 0."""
    return int(stream) or int(_devices.family(device) == "cuda")


def row_major_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DeviceArray:
    """An array in GPU memory, as `to_device` and the operations on its results return.

    It has no arithmetic. `numpy()` copies it to the host, and other libraries take it without a
    copy through DLPack or the CUDA array interface.
    """

    __module__ = "fewbits"
    __slots__ = (
        "__weakref__",
        "_address",
        "_device",
        "_dtype",
        "_is_queued",
        "_owner",
        "_shape",
        "_stream",
        "_strides",
        "_writable",
    )

    _address: int
    _device: str
    _dtype: DType
    _is_queued: bool  # whether the work that writes it may yet have to run
    _owner: object  # keeps the memory alive
    _shape: Shape
    _stream: int  # the last one to write it, which this keeps alive unless it came as an integer
    _strides: Shape | None  # only a view of another library's array may have any
    _writable: bool

    def __init__(self) -> None:
        raise TypeError("make a DeviceArray with fewbits.to_device(array, device)")

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def device(self) -> str:
        return self._device

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def numpy(self) -> HostArray:
        """Waits for the work that writes the array, then copies it to the host."""
        with ADAPTER.use_stream(self._device, self._stream):
            return ADAPTER.to_numpy(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(f"an array on {self._device} cannot reach the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != dlpack.device_code(_devices.CPU):
                raise BufferError(f"an array on {self._device} can only be copied to the host")
            host = self.numpy()
            return dlpack.write(
                dlpack.View(host, host.ctypes.data, *self._facts(_devices.CPU)), max_version
            )
        array = self
        if copy:
            with ADAPTER.use_stream(self._device, self._stream):
                array = ADAPTER.copy(self, self._dtype)
        if stream is None and _devices.family(self._device) == "xpu":
            # SYCL has no default queue that the consumer could mean.
            memory.synchronize(backend_for(self._device), self._stream)
        elif stream != _NO_ORDERING:
            consumer = stream_handle("__dlpack__: stream", stream or 0)
            memory.stream_wait(backend_for(self._device), self._stream, consumer)
        return dlpack.write(
            dlpack.View(array, array._address, *array._facts(self._device)), max_version
        )

    def _facts(self, device: str) -> tuple[Shape, DType, str, Shape | None, bool]:
        return self._shape, self._dtype, device, self._strides, self._writable

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if _devices.family(self._device) != "cuda":
            raise AttributeError(f"an array on {self._device} has no __cuda_array_interface__")
        return {
            "version": 3,
            "shape": self._shape,
            "strides": self._strides,
            "typestr": self._dtype.str,
            "data": (self._address if self.size else 0, not self._writable),
            "stream": exported_stream(self._device, self._stream),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _upload, (self.numpy(), self._device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self._shape}, dtype={self._dtype}, device={self._device!r})"


def wrap(
    owner: object,
    address: int,
    shape: Shape,
    dtype: DType,
    device: str,
    *,
    strides: Shape | None = None,
    writable: bool = True,
) -> DeviceArray:
    """A DeviceArray over memory that `owner` keeps alive."""
    array = object.__new__(DeviceArray)
    array._owner, array._address, array._device = owner, address, device
    array._shape, array._dtype = shape, dtype
    array._stream, array._is_queued, array._writable = _stream.get(), False, writable
    plain = row_major_strides(shape, dtype.itemsize)
    strided = strides and any(n > 1 and a != b for n, a, b in zip(shape, strides, plain))  # noqa: B905
    array._strides = strides if strided and array.size else None
    return array


def span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The range of bytes that an array touches, relative to its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def _upload(host: HostArray, device: str) -> DeviceArray:
    array: DeviceArray = ADAPTER.empty(host.shape, host.dtype, device)
    backend, stream = backend_for(device), _stream.get()
    memory.copy(backend, array._address, host.ctypes.data, host.nbytes, stream)
    memory.synchronize(backend, stream)  # so that any stream may read it
    array._stream, array._is_queued = 0, False
    return array


def pinned_empty(shape: Shape, dtype: DType, device: str) -> HostArray:
    """A NumPy array in pinned memory, whose address kernels on `device` can use."""
    nbytes = math.prod(shape) * dtype.itemsize
    allocation = memory.Allocation(backend_for(device), nbytes, pinned=True)
    view = dlpack.View(allocation, allocation.address, shape, dtype, _devices.CPU, None, True)
    return dlpack.as_numpy(view)


class DeviceArrayAdapter(Adapter):
    name = "fewbits"
    knows_writes = True
    plain_type = DeviceArray

    def device(self, array: Array) -> str:
        return str(array._device)

    def address(self, array: Array) -> int:
        return int(array._address)

    def strides(self, array: Array) -> Shape:
        return array._strides or row_major_strides(array._shape, array._dtype.itemsize)

    def is_contiguous(self, array: Array) -> bool:
        return array._strides is None

    def is_writable(self, array: Array) -> bool:
        return bool(array._writable)

    def mark_written(self, array: Array) -> None:
        array._stream, array._is_queued = _stream.get(), True

    def await_writes(self, array: Array, stream: int) -> None:
        if array._is_queued and array._stream != stream:
            memory.stream_wait(backend_for(array._device), array._stream, stream)

    def lend(self, array: Array, stream: int) -> bool:
        while isinstance(array, DeviceArray):
            array = array._owner
        return isinstance(array, memory.Allocation)  # whose freeing waits for the GPU

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        allocation = memory.Allocation(backend_for(device), math.prod(shape) * dtype.itemsize)
        array = wrap(allocation, allocation.address, shape, dtype, device)
        self.mark_written(array)  # as it is about to be
        return array

    def copy(self, array: Array, dtype: DType) -> Array:
        if array._strides or dtype != array._dtype:
            # There is no kernel for either, so the host does it.
            return _upload(np.array(self.to_numpy(array), dtype, order="C"), array._device)
        result = self.empty(array._shape, dtype, array._device)
        self.assign(result, array)
        return result

    def assign(self, to: Array, source: Array) -> None:
        if to._strides:
            raise ValueError("a strided GPU array of an unknown library cannot be written to")
        backend, stream = backend_for(to._device), _stream.get()
        for array in (to, source):
            self.await_writes(array, stream)
        memory.copy(backend, to._address, source._address, to.nbytes, stream)
        self.mark_written(to)

    def view(self, array: Array, shape: Shape, dtype: DType) -> Array:
        result = wrap(array, array._address, shape, dtype, array._device, writable=array._writable)
        result._stream, result._is_queued = array._stream, array._is_queued
        return result

    def window(self, array: Array, start: int, shape: Shape) -> Array:
        result = self.view(array, shape, array._dtype)
        result._address += start * array._dtype.itemsize
        return result

    def to_numpy(self, array: Array) -> HostArray:
        strides = self.strides(array)
        low, high = span(array._shape, strides, array._dtype.itemsize)
        data = np.empty(high - low, UINT8)
        backend, stream = backend_for(array._device), _stream.get()
        self.await_writes(array, stream)
        memory.copy(backend, data.ctypes.data, array._address + low, data.size, stream)
        memory.synchronize(backend, stream)
        return np.ndarray(array._shape, array._dtype, data, -low, array._strides)

    def from_numpy(self, array: HostArray, device: str) -> Array:
        return _upload(array, device)

    def serves(self, device: str) -> bool:
        return device != _devices.CPU

    def stream(self, device: str) -> int:
        return _stream.get()

    @contextlib.contextmanager
    def use_stream(self, device: str, stream: int) -> Iterator[None]:
        token = _stream.set(stream)
        try:
            yield
        finally:
            _stream.reset(token)


ADAPTER = DeviceArrayAdapter()
