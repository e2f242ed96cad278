"""JAX arrays that have values. They are only ever read here: fewbits.jax computes on them."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from fewbits import _devices
from fewbits._arrays import device_array
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._dtypes import DType, Shape


def device_name(device: Array) -> str:
    if device.platform == "cpu":
        return _devices.CPU
    family = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    if device.platform not in ("gpu", family):
        raise ValueError(f"fewbits has no backend for JAX's {device.platform} devices")
    return f"{family}:{device.local_hardware_id}"


def _jax_device(device: str) -> Array | None:
    try:
        found = jax.local_devices(backend=_devices.family(device))
    except RuntimeError:
        return None
    return next((each for each in found if device_name(each) == device), None)


class JaxAdapter(Adapter):
    name = "jax"
    is_immutable = True
    extension = "fewbits.jax"

    def unwrap(self, label: str, array: Array) -> Array:
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{label} is being traced by JAX, but its values are needed")
        if array.is_deleted():
            raise ValueError(f"{label} has been deleted or donated")
        return array

    def device(self, array: Array) -> str:
        return device_name(min(array.devices(), key=lambda device: device.id))

    def address(self, array: Array) -> int:
        if len(array.devices()) != 1:
            raise ValueError("a JAX array is spread over several devices; put it on one")
        return int(self.unwrap("a JAX array", array).block_until_ready().unsafe_buffer_pointer())

    def strides(self, array: Array) -> Shape:
        return device_array.row_major_strides(array.shape, array.dtype.itemsize)

    def is_contiguous(self, array: Array) -> bool:
        order = getattr(array.format.layout, "major_to_minor", None)
        return order is None or list(order) == sorted(order)

    def is_writable(self, array: Array) -> bool:
        return False

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        return self.from_numpy(np.zeros(shape, dtype), device)

    def copy(self, array: Array, dtype: DType) -> Array:
        return self.from_numpy(np.array(array, dtype, order="C"), self.device(array))

    def view(self, array: Array, shape: Shape, dtype: DType) -> Array:
        if (array.shape, array.dtype) == (shape, dtype):
            return array
        return array.reshape(-1).view(dtype).reshape(shape)

    def join(self, arrays: Sequence[Array], shape: Shape) -> Array:
        return jax.numpy.concatenate([array.reshape(-1) for array in arrays]).reshape(shape)

    def to_numpy(self, array: Array) -> HostArray:
        return np.asarray(array)

    def from_numpy(self, array: HostArray, device: str) -> Array:
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise TypeError(f"JAX would narrow {array.dtype}: enable jax_enable_x64")
        return jax.device_put(array, _jax_device(device))

    def adopt(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return self.from_numpy(array, _devices.CPU)
        return jax.dlpack.from_dlpack(array)

    def serves(self, device: str) -> bool:
        return _jax_device(device) is not None


ADAPTER = JaxAdapter()
