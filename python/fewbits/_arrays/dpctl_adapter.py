"""The usm_ndarrays of dpctl and dpnp. This module is imported when the first one arrives.

Each belongs to a queue, which may be out of order, and frees its memory without waiting for it.
So every method here returns with its work done, and so does every operation on such an array.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import dpctl
import dpctl.memory
import numpy as np

from fewbits import _devices
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._calls import memory
from fewbits._dtypes import DType, Shape
from fewbits._loader import backend_for, xpu

# dpctl.tensor is moving into dpnp. Whichever has made the first array is imported already.
tensor: Any = sys.modules.get("dpnp.tensor") or sys.modules["dpctl.tensor"]

_T = TypeVar("_T")
_stream = contextvars.ContextVar("fewbits_dpctl_stream", default=0)  # of the kernels
_queue: contextvars.ContextVar[Any] = contextvars.ContextVar("fewbits_dpctl_queue", default=None)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@functools.lru_cache(maxsize=64)
def _device_name(queue: Any) -> str:
    device = queue.sycl_device
    if device.parent_device or queue.sycl_context != device.sycl_platform.default_context:
        raise ValueError(
            f"an array on {device.name.strip()} is on a sub-device or in a SYCL context of its "
            "own; it must be on a whole device, in the default context"
        )
    return f"xpu:{xpu.ordinal_at(device.get_device_id())}"


def _queue_for(device: str) -> Any:
    """Where a new array belongs: beside the operation's leading one, else on the default queue."""
    queue = _queue.get()
    if queue is not None and _device_name(queue) == device:
        return queue
    position = xpu.driver().gpus[backend_for(device).target].position
    return tensor.Device.create_device(dpctl.get_devices()[position]).sycl_queue


def _require_dtype(dtype: DType) -> DType:
    if dtype.isbuiltin == 2:  # one of ml_dtypes
        raise TypeError(f"dpctl and dpnp have no {dtype}: ask for float16 or float32")
    return dtype


class DpctlAdapter(Adapter):
    name = "dpctl"
    frees_at_once = True

    def usm(self, array: Array) -> Array:
        """The usm_ndarray behind one of this library's arrays."""
        return array

    def wrap(self, usm: Array) -> Array:
        """The reverse of `usm`."""
        return usm

    def unwrap(self, label: str, array: Array) -> Array:
        array.sycl_queue.wait()  # the kernels may go to another
        return array

    def device(self, array: Array) -> str:
        return _device_name(array.sycl_queue)

    def address(self, array: Array) -> int:
        return int(self.usm(array)._pointer)

    def strides(self, array: Array) -> Shape:
        return tuple(stride * array.itemsize for stride in self.usm(array).strides)

    def is_contiguous(self, array: Array) -> bool:
        return bool(self.usm(array).flags.c_contiguous)

    def is_writable(self, array: Array) -> bool:
        return bool(self.usm(array).flags.writable)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        queue = _queue_for(device)
        return self.wrap(tensor.empty(shape, dtype=_require_dtype(dtype), sycl_queue=queue))

    def copy(self, array: Array, dtype: DType) -> Array:
        result = self.empty(tuple(array.shape), dtype, self.device(array))
        self.assign(result, array)
        return result

    def assign(self, to: Array, source: Array) -> None:
        self._finish(source)
        self.usm(to)[...] = self.usm(source).to_device(to.sycl_queue)
        to.sycl_queue.wait()

    def view(self, array: Array, shape: Shape, dtype: DType) -> Array:
        if not math.prod(shape):
            return self.wrap(tensor.empty(shape, dtype=dtype, sycl_queue=array.sycl_queue))
        data = dpctl.memory.as_usm_memory(self.usm(array))
        return self.wrap(tensor.usm_ndarray(shape, _require_dtype(dtype), buffer=data))

    def window(self, array: Array, start: int, shape: Shape) -> Array:
        flat = self.usm(self.view(array, (math.prod(array.shape),), self.dtype(array)))
        inner = self.wrap(flat[start : start + math.prod(shape)])
        return self.view(inner, shape, self.dtype(array))

    def alias(self, array: Array) -> Array:
        result = super().alias(array)
        self.usm(result).flags.writable = False
        return result

    def to_numpy(self, array: Array) -> HostArray:
        self._finish(array)
        return np.asarray(tensor.asnumpy(self.usm(array)))

    def from_numpy(self, array: HostArray, device: str) -> Array:
        queue = _queue_for(device)
        result = tensor.asarray(array, dtype=_require_dtype(array.dtype), sycl_queue=queue)
        queue.wait()
        return self.wrap(result)

    def serves(self, device: str) -> bool:
        return _devices.family(device) == "xpu"

    def stream(self, device: str) -> int:
        return _stream.get()

    def stream_of(self, array: Array, device: str) -> int:
        return int(array.sycl_queue.addressof_ref())

    def use_stream(self, device: str, stream: int) -> contextlib.AbstractContextManager[object]:
        return _setting(_stream, stream)

    def beside(self, array: Array) -> contextlib.AbstractContextManager[object]:
        return _setting(_queue, array.sycl_queue)

    def _finish(self, array: Array) -> None:
        """Waits for the kernels that may be writing the array."""
        memory.synchronize(backend_for(self.device(array)), _stream.get())


ADAPTER = DpctlAdapter()
