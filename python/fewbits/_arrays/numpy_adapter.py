"""NumPy arrays."""

from __future__ import annotations

import numpy as np

from fewbits._arrays import runners
from fewbits._arrays.adapter import Adapter, Array, HostArray
from fewbits._devices import CPU
from fewbits._dtypes import DType, Shape


class NumpyAdapter(Adapter):
    name = "numpy"
    plain_type = np.ndarray

    def unwrap(self, label: str, array: Array) -> Array:
        if type(array) is np.ndarray:
            return array
        if hasattr(array, "mask") and hasattr(array, "filled"):
            raise TypeError(f"{label} is a masked array, whose mask would be lost: use .filled()")
        try:
            return np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{label} is not a regular array: {error}") from None

    def device(self, array: Array) -> str:
        return CPU

    def dtype(self, array: Array) -> DType:
        dtype: DType = array.dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def strides(self, array: Array) -> Shape:
        return tuple(array.strides)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous and array.dtype.isnative)

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def empty(self, shape: Shape, dtype: DType, device: str) -> Array:
        return np.empty(shape, dtype)

    def copy(self, array: Array, dtype: DType) -> Array:
        return np.array(array, dtype, order="C")

    def alias(self, array: Array) -> Array:
        view = array.view()
        view.flags.writeable = False
        return view

    def to_numpy(self, array: Array) -> HostArray:
        return np.asarray(array)

    def from_numpy(self, array: HostArray, device: str) -> Array:
        return array

    def lend(self, array: Array, stream: int) -> bool:
        return True  # a GPU sees only copies, and pinned memory, whose freeing waits

    def serves(self, device: str) -> bool:
        return device == CPU

    def runner(self, x: Array, call: runners.PlannedCall) -> runners.Runner | None:
        return runners.for_numpy(call) if type(x) is np.ndarray and x.dtype.isnative else None


ADAPTER = NumpyAdapter()
