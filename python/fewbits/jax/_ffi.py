"""Calls into the libraries through XLA's FFI. One handler serves every operation."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from fewbits import _arrays, _devices, _loader
from fewbits._arrays import Array, jax_adapter
from fewbits._calls import xla
from fewbits._dtypes import UINT8, DType, Shape
from fewbits._errors import BackendError
from fewbits._loader import Backend

_TARGET = "fewbits"
_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}


class Backends(NamedTuple):
    """A traced function may be compiled for the host or a GPU, so a call prepares for both."""

    cpu: Backend | None
    gpu: Backend | None


def is_traced(array: Array) -> bool:
    return isinstance(array, jax.core.Tracer)


@functools.cache
def _register(family: str, handler: int) -> None:
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler))  # type: ignore[no-untyped-call]
    jax.ffi.register_ffi_target(_TARGET, capsule, platform=_PLATFORMS[family])


def _backend(device: str, *, required: bool) -> Backend | None:
    try:
        backend = _loader.backend_for(device)
        if backend.device != device:
            raise BackendError(
                "JAX arrays on the cpu are not copied to a GPU: add cpu to FEWBITS_BACKEND, or "
                "move them with jax.device_put"
            )
    except BackendError:
        if required:
            raise
        return None
    _register(_devices.family(device), xla.handler_address(backend))
    return backend


def backends(operation: str, arrays: Mapping[str, Array | None]) -> Backends:
    """Refuses arrays on different devices. NumPy's go wherever they are needed, as usual in JAX."""
    devices = {}
    for name, array in arrays.items():
        if array is not None and not is_traced(array):
            adapter, plain = _arrays.accept(f"{operation}: {name}", array)
            if adapter is not _arrays.NUMPY:
                devices[adapter.device(plain)] = name
    if len(devices) > 1:
        where = " but ".join(f"{name} is on {device}" for device, name in devices.items())
        raise ValueError(f"{operation}: {where}; move one of them")
    default = jax_adapter.device_name(jax.local_devices()[0])
    device = next(iter(devices), default)
    gpu = default if device == _devices.CPU else device
    return Backends(
        _backend(_devices.CPU, required=device == _devices.CPU),
        None if gpu == _devices.CPU else _backend(gpu, required=device == gpu),
    )


def call(
    where: Backends,
    operation: str,
    fields: Mapping[str, Any],
    inputs: Mapping[str, Array | None],
    outputs: Mapping[str, tuple[Shape, DType]],
    workspace: Callable[[Backend], int] = lambda backend: 0,
) -> dict[str, Array]:
    """Buffers are named by their fb_xla_role. One that is both input and output is updated."""
    given = {role: array for role, array in inputs.items() if array is not None}
    usable = [backend for backend in where if backend]
    nbytes = workspace(where.gpu) if where.gpu else 0  # on the host, the handler allocates
    outputs = {**outputs, "workspace": ((nbytes,), UINT8)} if nbytes else outputs
    cpu_target = where.cpu.target if where.cpu else -1
    fields = {**fields, "cpu_target": cpu_target, "workspace_bytes": nbytes}
    results = jax.ffi.ffi_call(
        _TARGET,
        [jax.ShapeDtypeStruct(*spec) for spec in outputs.values()],  # type: ignore[no-untyped-call]
        vmap_method="sequential",
        input_output_aliases={
            index: list(outputs).index(role) for index, role in enumerate(given) if role in outputs
        },
    )(*given.values(), call=xla.pack(usable[0], operation, [*given, *outputs], fields))
    return dict(zip(outputs, results, strict=True))
