"""The place where one operation runs, and the checked buffers that native code gets there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable
from types import TracebackType

import numpy as np

from fewbits import _arrays, _dtypes
from fewbits._arrays import Adapter, Array, in_flight
from fewbits._arrays.device_array import span
from fewbits._calls import memory
from fewbits._checks import stream_handle
from fewbits._devices import CPU
from fewbits._dtypes import FLOATS, UINT8, DType, Shape
from fewbits._loader import backend_for

__all__ = ["GPU_ALIGNMENT", "Buffer", "CallContext", "stream_handle"]

GPU_ALIGNMENT = 16


class Buffer:
    """Contiguous, aligned memory on the backend's device, alive as long as this object."""

    __slots__ = ("adapter", "address", "array", "dtype", "given", "shape")

    def __init__(self, adapter: Adapter, array: Array, dtype: DType) -> None:
        self.adapter = adapter
        self.array = array
        self.address = adapter.address(array)
        self.shape: Shape = tuple(array.shape)
        self.dtype = dtype
        self.given: Array | None = None  # the caller's own array, if this is an output

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class CallContext:
    """Follows the library, device and stream of one leading array:

        with CallContext("scale", "x", x, stream) as context:
            values = context.input("x", x)
            result = context.output("out", out, values.shape, values.dtype)
            native_call(context.backend, values.address, result.address, context.stream)
            return context.result(result)

    It makes whatever copies native code needs, of strided or misaligned arrays and of host arrays
    when FEWBITS_BACKEND sends them to a GPU, and on leaving writes outputs back.
    """

    def __init__(self, operation: str, name: str, array: Array, stream: object = None) -> None:
        self.operation = operation
        self._leader = name
        self.stream = 0 if stream is None else stream_handle(f"{operation}: stream", stream)
        self.adapter, plain = _arrays.accept(f"{operation}: {name}", array, self.stream)
        self.device = self.adapter.device(plain)  # of the caller's arrays
        self.backend = backend_for(self.device)
        self.on_gpu = self.backend.device != CPU
        self.staged = self.backend.device != self.device
        self._allocator = self.adapter
        if self.staged or self.adapter.is_immutable:
            self._allocator = _arrays.default_adapter(self.backend.device)
        if self.stream and not self.on_gpu:
            raise ValueError(f"{operation}: a stream was given, but {name} is on the cpu")
        if stream is None and self.on_gpu:
            self.stream = self._allocator.stream_of(plain, self.backend.device)
        self._beside = self._allocator.beside(plain)
        self._caller_orders = stream is not None
        self._must_wait = self._allocator.frees_at_once
        self._streams: contextlib.ExitStack | None = None
        self._buffers: list[Buffer] = []
        self._borrowed: list[Array] = []  # whose libraries may reuse their memory too early
        self._occupied: list[tuple[int, int]] = []
        self._outputs: list[tuple[Adapter, Array, Buffer]] = []

    def __enter__(self) -> CallContext:
        if self._beside:
            self._streams = contextlib.ExitStack()
            self._streams.enter_context(self._beside)
        self._join_stream(self._allocator)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                for adapter, array, buffer in self._outputs:
                    if buffer.array is not array:
                        adapter.assign(array, self._unstage(buffer, adapter))
                    adapter.mark_written(array)
            if self._must_wait:
                memory.synchronize(self.backend, self.stream)
            elif self._borrowed:
                in_flight.hold(self.backend, self.stream, self._borrowed)
            in_flight.release(self.backend, self.stream)
        finally:
            if self._streams:
                self._streams.close()

    def input(
        self,
        name: str,
        array: Array,
        dtypes: Collection[DType] | None = FLOATS,
        *,
        shape: Shape | None = None,
        convert: DType | None = None,
    ) -> Buffer:
        """An array to read. It must have one of `dtypes`, and is then converted if asked."""
        adapter, plain, dtype = self._accept(name, array, dtypes, shape)
        buffer = self._prepare(adapter, plain, dtype if convert is None else convert)
        self._occupied.append(_extent(adapter, plain, dtype))
        return buffer

    def occupy(self, array: Array) -> None:
        """Notes memory that is read without going through `input`."""
        adapter, plain = _arrays.accept(self.operation, array)
        self._occupied.append(_extent(adapter, plain, adapter.dtype(plain)))

    def update(
        self,
        name: str,
        array: Array,
        dtypes: Collection[DType] | None = FLOATS,
        *,
        shape: Shape | None = None,
    ) -> Buffer:
        """An array to read and change in place."""
        adapter, plain, dtype = self._accept(name, array, dtypes, shape)
        self._require_writable(name, array, adapter, plain)
        return self._track(array, adapter, plain, self._prepare(adapter, plain, dtype))

    def output(self, name: str, array: Array | None, shape: Shape, dtype: DType) -> Buffer:
        """The caller's array to fill, or a new one for None. Declare the inputs first."""
        if array is None:
            return self.empty(shape, dtype)
        adapter, plain, _ = self._accept(name, array, (dtype,), shape)
        self._require_writable(name, array, adapter, plain)
        low, high = _extent(adapter, plain, dtype)
        overlaps = any(low < end and start < high for start, end in self._occupied)
        if self.staged or overlaps or not self._is_ready(adapter, plain, dtype):
            buffer = self.empty(shape, dtype, None if self.staged else adapter)
        else:
            buffer = Buffer(adapter, plain, dtype)
        return self._track(array, adapter, plain, buffer)

    def empty(self, shape: Shape, dtype: DType, adapter: Adapter | None = None) -> Buffer:
        adapter = adapter or self._allocator
        self._join_stream(adapter)
        return self._keep(Buffer(adapter, adapter.empty(shape, dtype, self.backend.device), dtype))

    def zeros(self, shape: Shape, dtype: DType) -> Buffer:
        buffer = self.empty(shape, dtype)
        if self.on_gpu:
            memory.zero(self.backend, buffer.address, buffer.nbytes, self.stream)
        else:
            buffer.adapter.to_numpy(buffer.array)[...] = 0
        return buffer

    def workspace(self, nbytes: int) -> int:
        """The address of scratch memory that lasts as long as the context; 0 for no bytes."""
        return self.empty((nbytes,), UINT8).address if nbytes else 0

    def upload(self, array: _arrays.HostArray) -> Buffer:
        """A NumPy array of the package's own making, on the backend's device."""
        moved = self._allocator.from_numpy(np.asarray(array, order="C"), self.backend.device)
        return self._prepare(self._allocator, moved, array.dtype)

    def download(self, buffer: Buffer) -> _arrays.HostArray:
        """Waits for the stream."""
        return buffer.adapter.to_numpy(buffer.array)

    def result(self, buffer: Buffer) -> Array:
        """What the caller gets: their own `out`, or an array of the leading array's kind."""
        if buffer.given is not None:
            return buffer.given
        result = self._unstage(buffer, self.adapter)
        return result if self.staged else self.adapter.adopt(result)

    def use(self, adapter: Adapter, arrays: Iterable[Array]) -> None:
        """Declares arrays that the kernels will reach without their going through `input`."""
        if not self.on_gpu or self.staged:
            return
        self._follow(adapter)
        if adapter.knows_writes or self._caller_orders:
            for array in arrays:
                adapter.await_writes(array, self.stream)
                if self._caller_orders and not adapter.lend(array, self.stream):
                    self._borrowed.append(array)
            self._must_wait |= bool(self._borrowed) and self.device.startswith("xpu")  # no events

    def _follow(self, adapter: Adapter) -> None:
        """Keeps order with the library of an argument. In SYCL, no two share a default stream."""
        if adapter is self._allocator or not self.device.startswith("xpu"):
            return
        if not self._caller_orders:
            memory.stream_wait(self.backend, adapter.stream(self.device), self.stream)
        self._must_wait |= adapter.frees_at_once or not self._caller_orders

    def require_device(self, name: str, device: str) -> None:
        if device != self.device:
            raise ValueError(
                f"{self.operation}: {name} is on {device} but {self._leader} is on {self.device}; "
                "move one of them"
            )

    def _accept(
        self, name: str, array: Array, dtypes: Collection[DType] | None, shape: Shape | None
    ) -> tuple[Adapter, Array, DType]:
        label = f"{self.operation}: {name}"
        adapter, plain = _arrays.accept(label, array, self.stream)
        # A library whose streams are unknown could read or reuse the memory too early.
        is_unordered = adapter.is_immutable or _arrays.adapter_of(array) is None
        self._must_wait |= is_unordered and self.on_gpu and not self._caller_orders
        dtype = adapter.dtype(plain)
        if dtypes is not None and dtype not in dtypes:
            raise TypeError(f"{label} is {dtype} but must be {_dtypes.describe(dtypes)}")
        self.require_device(name, adapter.device(plain))
        self.use(adapter, (plain,))
        if shape is not None and tuple(plain.shape) != shape:
            raise ValueError(f"{label} has shape {tuple(plain.shape)} but must have {shape}")
        return adapter, plain, dtype

    def _require_writable(self, name: str, given: Array, adapter: Adapter, plain: Array) -> None:
        label = f"{self.operation}: {name}"
        if isinstance(given, (np.generic, list, tuple, range, int, float)):
            raise TypeError(f"{label} must be an array, not {type(given).__name__}")
        if not adapter.is_writable(plain):
            raise ValueError(f"{label} is read-only")
        if not adapter.is_contiguous(plain) and _repeats_elements(adapter, plain):
            raise ValueError(f"{label} has elements that share memory, as a broadcast array does")

    def _is_ready(self, adapter: Adapter, array: Array, dtype: DType) -> bool:
        alignment = GPU_ALIGNMENT if self.on_gpu else dtype.itemsize
        return (
            adapter.is_contiguous(array)
            and adapter.dtype(array) == dtype
            and adapter.address(array) % alignment == 0
        )

    def _prepare(self, adapter: Adapter, array: Array, dtype: DType) -> Buffer:
        if self.staged and adapter.device(array) == CPU:
            host = np.asarray(adapter.to_numpy(array), dtype, order="C")
            adapter, array = self._allocator, self._allocator.from_numpy(host, self.backend.device)
        elif not self._is_ready(adapter, array, dtype):
            self._join_stream(adapter)
            array = adapter.copy(array, dtype)
        return self._keep(Buffer(adapter, array, dtype))

    def _unstage(self, buffer: Buffer, adapter: Adapter) -> Array:
        return adapter.from_numpy(self.download(buffer), CPU) if self.staged else buffer.array

    def _keep(self, buffer: Buffer) -> Buffer:
        self._buffers.append(buffer)
        return buffer

    def _track(self, given: Array, adapter: Adapter, plain: Array, buffer: Buffer) -> Buffer:
        self._join_stream(adapter)
        buffer.given = given
        self._outputs.append((adapter, plain, buffer))
        return buffer

    def _join_stream(self, adapter: Adapter) -> None:
        """A library's copies and allocations are safe only on the stream that the kernels use."""
        device = self.backend.device
        if not self.on_gpu or (self.staged and adapter is not self._allocator):
            return
        if adapter.stream(device) != self.stream:
            self._streams = self._streams or contextlib.ExitStack()
            self._streams.enter_context(adapter.use_stream(device, self.stream))


def _extent(adapter: Adapter, array: Array, dtype: DType) -> tuple[int, int]:
    address = adapter.address(array)
    if adapter.is_contiguous(array):
        return address, address + math.prod(array.shape) * dtype.itemsize
    low, high = span(tuple(array.shape), adapter.strides(array), dtype.itemsize)
    return address + low, address + high


def _repeats_elements(adapter: Adapter, array: Array) -> bool:
    """True unless each axis steps over all that the finer axes cover."""
    covered = adapter.dtype(array).itemsize
    steps = map(abs, adapter.strides(array))
    for step, length in sorted(zip(steps, array.shape, strict=True)):
        if length > 1 and step < covered:
            return 0 not in array.shape
        covered += step * (length - 1)
    return False
