"""What the package needs to know about an array library."""

from __future__ import annotations

import abc
import contextlib
import importlib
import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from fewbits._arrays.runners import PlannedCall, Runner
from fewbits._dtypes import CODES, FLOATS, DType, Shape
from fewbits._dtypes import HostArray as HostArray


class ArrayLike(Protocol):
    """An array of NumPy, PyTorch, CuPy, JAX, dpctl or another library, in public signatures."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> object: ...


ArrayT = TypeVar("ArrayT", bound=ArrayLike)  # where a result has the type of an argument
Integers: TypeAlias = ArrayLike | Sequence["Integers"] | int
Array: TypeAlias = Any  # behind an adapter, or of whichever library holds a weight


class Adapter(abc.ABC):
    """One per library. Work on a GPU goes to the stream that `stream` reports."""

    name: str
    is_immutable = False  # then results are made as NumPy arrays or DeviceArrays, and adopted
    frees_at_once = False  # even memory that queued work has yet to use
    knows_writes = False  # its arrays do, so that `await_writes` has work to do
    plain_type: Any = None  # of the arrays that `unwrap` has no need to look at
    # A framework that traces or differentiates takes operations over. The package named here puts
    # its versions of them in `operations` when it is imported.
    extension = ""
    operations: Any = None

    def take_over(self) -> Any:
        """The framework's versions of the operations."""
        importlib.import_module(self.extension)
        return self.operations

    def unwrap(self, label: str, array: Array) -> Array:
        """The plain array behind a subclass; a TypeError if it has no memory of its own."""
        return array

    @abc.abstractmethod
    def device(self, array: Array) -> str: ...

    def dtype(self, array: Array) -> DType:
        dtype: DType = array.dtype
        return dtype

    @abc.abstractmethod
    def address(self, array: Array) -> int:
        """Of the first element."""

    @abc.abstractmethod
    def strides(self, array: Array) -> Shape:
        """In bytes."""

    @abc.abstractmethod
    def is_contiguous(self, array: Array) -> bool:
        """Whether its memory holds its values plainly, in row-major order."""

    def is_writable(self, array: Array) -> bool:
        return True

    def mark_written(self, array: Array) -> None:  # noqa: B027
        """Tells the library that native code has changed the array."""

    def describe_all(
        self, arrays: Sequence[Array], device: str, writable: bool
    ) -> tuple[list[int], list[Shape], list[int]] | None:
        """The addresses, shapes and fb_dtypes of a long list, quickly.

        None unless all are plain, contiguous float arrays of this library on `device`.
        """
        addresses, shapes, codes = [], [], []
        for array in arrays:
            if type(array) is not self.plain_type or self.device(array) != device:
                return None
            dtype, address = self.dtype(array), self.address(array)
            if dtype not in FLOATS or address % dtype.itemsize or not self.is_contiguous(array):
                return None
            if writable and not self.is_writable(array):
                return None
            addresses.append(address)
            shapes.append(tuple(array.shape))
            codes.append(CODES[dtype])
        return addresses, shapes, codes

    def mark_all_written(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self.mark_written(array)

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: DType, device: str) -> Array: ...

    @abc.abstractmethod
    def copy(self, array: Array, dtype: DType) -> Array:
        """A new contiguous array, converted to `dtype`."""

    def assign(self, to: Array, source: Array) -> None:
        """Both are this library's, with one shape, dtype and device. `to` may be strided."""
        to[...] = source

    def view(self, array: Array, shape: Shape, dtype: DType) -> Array:
        """The bytes of a contiguous array under another shape and dtype."""
        return array.reshape(-1).view(dtype).reshape(shape)

    def window(self, array: Array, start: int, shape: Shape) -> Array:
        """The elements of a contiguous array from number `start` on, sharing its memory."""
        return array.reshape(-1)[start : start + math.prod(shape)].reshape(shape)

    def join(self, arrays: Sequence[Array], shape: Shape) -> Array:
        """The elements of contiguous arrays, one array after another."""
        joined = self.empty(shape, self.dtype(arrays[0]), self.device(arrays[0]))
        start = 0
        for array in arrays:
            self.assign(self.window(joined, start, tuple(array.shape)), array)
            start += math.prod(array.shape)
        return joined

    def alias(self, array: Array) -> Array:
        """Another object over a contiguous array's memory, read-only if the library allows."""
        return self.view(array, tuple(array.shape), self.dtype(array))

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> HostArray:
        """Shares memory with a host array; waits for a device array and copies it."""

    @abc.abstractmethod
    def from_numpy(self, array: HostArray, device: str) -> Array:
        """May share memory with `array`, which is contiguous."""

    def adopt(self, array: Array) -> Array:
        """A finished result as this library's array."""
        return array

    def serves(self, device: str) -> bool:
        """Whether the library, as installed, can hold arrays on the device."""
        return True

    def stream(self, device: str) -> int:
        """The library's current stream on a GPU."""
        return 0

    def stream_of(self, array: Array, device: str) -> int:
        """The stream of an operation that this array leads."""
        return self.stream(device)

    def beside(self, array: Array) -> contextlib.AbstractContextManager[object] | None:
        """If arrays belong to streams, a context in which new ones belong to this one's."""
        return None

    def use_stream(self, device: str, stream: int) -> contextlib.AbstractContextManager[object]:
        """Makes a stream current, so that the library's copies and allocations follow it."""
        return contextlib.nullcontext()

    def await_writes(self, array: Array, stream: int) -> None:  # noqa: B027
        """Makes `stream` wait for the work that writes the array, if the array knows of that."""

    def lend(self, array: Array, stream: int) -> bool:
        """Has the library leave the array's memory alone until `stream` has run its queued work.

        False if it cannot, and the array itself must be kept.
        """
        return False

    def tracks_gradient(self, array: Array) -> bool:
        """Whether a result computed from this argument has to be differentiable."""
        return False

    def is_observed(self) -> bool:
        """Whether the framework is recording or transforming each operation."""
        return False

    def runner(self, x: Array, call: PlannedCall) -> Runner | None:
        """What repeats the call for other arrays like x, if there is a short way to."""
        return None

    def has_dense(self, device: str) -> bool:
        """Whether `dense_product` is there, and fast."""
        return False

    def dense_product(
        self, x: Array, w: Array, bias: Array | None, y: Array, *, transpose: bool
    ) -> None:
        """y = x @ w + bias, or x @ w.T + bias. All are contiguous and of one dtype."""
        raise NotImplementedError
