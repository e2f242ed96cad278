"""Arrays of any library behind one interface. Only an adapter knows pointers and streams."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from fewbits import _devices
from fewbits._arrays import device_array, numpy_adapter
from fewbits._arrays.adapter import Adapter, Array, ArrayLike, ArrayT, HostArray, Integers
from fewbits._arrays.device_array import DeviceArray, pinned_empty

__all__ = [
    "Adapter",
    "Array",
    "ArrayLike",
    "ArrayT",
    "DeviceArray",
    "HostArray",
    "Integers",
    "accept",
    "adapter_of",
    "default_adapter",
    "move",
    "pinned_empty",
    "to_device",
    "to_numpy",
]

NUMPY: Adapter = numpy_adapter.ADAPTER
DEVICE_ARRAY: Adapter = device_array.ADAPTER

# Recognised by the names of their base classes, so that no framework is imported to ask.
_MODULES = {
    ("torch", "Tensor"): "torch_adapter",
    ("cupy", "ndarray"): "cupy_adapter",
    ("dpctl", "usm_ndarray"): "dpctl_adapter",
    ("dpnp", "usm_ndarray"): "dpctl_adapter",
    ("dpnp", "dpnp_array"): "dpnp_adapter",
    ("jax", "Array"): "jax_adapter",
    ("jaxlib", "ArrayImpl"): "jax_adapter",
    ("jax", "Tracer"): "jax_adapter",
}
_adapters: dict[type, Adapter] = {np.ndarray: NUMPY, DeviceArray: DEVICE_ARRAY}


def adapter_of(array: object) -> Adapter | None:
    """The adapter of a known library's array; None for anything else."""
    kind = type(array)
    if kind in _adapters:
        return _adapters[kind]
    if isinstance(array, (np.ndarray, np.generic, list, tuple, range, int, float)):
        return NUMPY
    for base in kind.__mro__:
        module = _MODULES.get((str(base.__module__).partition(".")[0], base.__name__))
        if module:
            _adapters[kind] = importlib.import_module(f"{__name__}.{module}").ADAPTER
            return _adapters[kind]
    return None


def accept(label: str, array: object, stream: int = 0) -> tuple[Adapter, Array]:
    """An argument as a plain array, with its adapter. Nothing is copied.

    An unknown library is told that its array will be used on `stream`.
    """
    adapter = adapter_of(array)
    if adapter is None:
        from fewbits._arrays import foreign

        view = foreign.borrow(label, array, stream)
        return DEVICE_ARRAY if isinstance(view, DeviceArray) else NUMPY, view
    return adapter, adapter.unwrap(label, array)


def needs_xla(leader: object, *others: object) -> bool:
    """Whether the leading array is JAX's, or any other is being traced by JAX."""
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", None)
    if tracer is None:
        return False
    adapter = adapter_of(leader)
    return bool(adapter and adapter.name == "jax") or any(isinstance(a, tracer) for a in others)


def xla_operations() -> Any:
    """The versions of the operations for which `needs_xla` asks. Getting them registers pytrees."""
    return importlib.import_module(f"{__name__}.jax_adapter").ADAPTER.take_over()


def default_adapter(device: str) -> Adapter:
    """For results with no framework to follow."""
    return NUMPY if device == _devices.CPU else DEVICE_ARRAY


def to_numpy(array: object, label: str = "array") -> HostArray:
    """Contiguous and in native byte order. It may share memory with a host array."""
    adapter, plain = accept(label, array)
    return np.asarray(adapter.to_numpy(plain), adapter.dtype(plain), order="C")


def move(array: object, device: str, like: Adapter | None = None, label: str = "array") -> Array:
    """The array on `device`, held by `like` or else its own library, if that can hold it there."""
    adapter, plain = accept(label, array)
    wanted = like or adapter
    if not wanted.serves(device):
        wanted = default_adapter(device)
    if wanted is adapter and adapter.device(plain) == device:
        return plain
    return wanted.from_numpy(to_numpy(plain), device)


def to_device(array: ArrayLike, device: str) -> DeviceArray | HostArray:
    """Copies an array of any library to a device.

    Args:
        array: Numbers of any dtype.
        device: "cpu", "cuda:0" and so on.

    Returns:
        A DeviceArray on a GPU, and NumPy's on "cpu". One that is that already is not copied.

    Raises:
        TypeError: `array` is not an array of numbers.
        ValueError: `device` is not the name of a device.
        BackendError: No library can run there.

    Examples:
        >>> fb.to_device(np.ones(2, np.float16), "cpu")
        array([1., 1.], dtype=float16)
    """
    device = _devices.resolve("to_device: device", device)
    label = "to_device: array"
    adapter, plain = accept(label, array)
    if adapter.dtype(plain).hasobject:
        raise TypeError(f"{label} holds Python objects, not numbers")
    moved: DeviceArray | HostArray = move(plain, device, default_adapter(device), label)
    return moved
