"""What a suite measures with: a device, the libraries that are installed, data and timers."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

import fewbits as fb
from fewbits import _arrays, _devices, _dtypes, _loader, _tensor
from fewbits._arrays import Array
from fewbits._bench import timers
from fewbits._calls import memory
from fewbits._dtypes import FLOAT32, UINT8, DType, Shape
from fewbits._loader import candidates

# Rotating over this much data keeps the caches from serving it.
_ROTATION_BYTES = {"gpu": 300_000_000, "cpu": 150_000_000, "quick": 2_000_000}
_MOST_COPIES = 512

TOLERANCES = {"float32": 2e-4, "float16": 1e-3, "bfloat16": 4e-3}
LOOSE_TOLERANCE = 2e-2  # for peers, and wherever activations are quantized


def default_device() -> str:
    for family in candidates.DRIVERS:
        for device in candidates.gpu_devices(family):
            try:
                return _loader.backend_for(device).device
            except fb.BackendError:
                continue
    return _devices.CPU


def _optional(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _torch_adapter() -> _arrays.Adapter:
    from fewbits._arrays.torch_adapter import ADAPTER

    return ADAPTER


class Harness:
    """Arrays are NumPy's on the CPU. On a GPU they are PyTorch's, or without it DeviceArrays."""

    def __init__(self, device: str, *, peers: bool, quick: bool = False, threads: int = 0) -> None:
        self.backend = _loader.backend_for(_devices.resolve("--device", device))
        self.device = self.backend.device
        self.on_gpu = self.device != _devices.CPU
        self.quick = quick
        self.adapter = _arrays.default_adapter(self.device)
        self.torch: Any = _optional("torch") if peers or self.on_gpu else None
        self._graph_timer = None
        if self.torch and self.on_gpu:
            if _torch_adapter().serves(self.device):
                self.adapter = _torch_adapter()
                self.torch.cuda.set_device(_devices.ordinal(self.device))
                self._graph_timer = timers.GraphTimer(self.torch)
            else:
                self.torch = None
        self.bnb: Any = _optional("bitsandbytes") if peers and self.torch else None
        if threads:
            fb.set_num_threads(threads)
            if self.torch:
                self.torch.set_num_threads(threads)
        self._random = np.random.default_rng(0)

    def versions(self) -> dict[str, str]:
        return {m.__name__: str(m.__version__) for m in (np, self.torch, self.bnb) if m}

    def dtype(self, name: str | None) -> DType:
        return _dtypes.resolve("--dtype", name or ("bfloat16" if self.on_gpu else "float32"))

    def random(self, shape: Shape, dtype: DType) -> Array:
        if self._graph_timer:
            return self.torch.randn(shape, dtype=getattr(self.torch, dtype.name), device="cuda")
        return self.put(self._random.standard_normal(shape, FLOAT32).astype(dtype, copy=False))

    def put(self, array: _arrays.HostArray) -> Array:
        return self.adapter.from_numpy(array, self.device)

    def as_torch(self, array: Array) -> Array:
        """For a peer. It shares the array's memory, unless that is read-only."""
        return _arrays.move(array, self.device, _torch_adapter())

    def floats(self, array: Array) -> Array:
        """As float32, in a library that has arithmetic: for working out expected results."""
        return (
            array.float()
            if self._graph_timer
            else _arrays.to_numpy(array).astype(FLOAT32, copy=False)
        )

    def copy_count(self, nbytes: int) -> int:
        kind = "quick" if self.quick else "gpu" if self.on_gpu else "cpu"
        return min(_ROTATION_BYTES[kind] // max(nbytes, 1) + 1, _MOST_COPIES)

    def copies(self, original: Any) -> list[Any]:
        """Of an array or a QuantizedTensor: enough of them, the original included."""
        count = self.copy_count(original.nbytes)
        return [original, *(self._copy(original) for _ in range(count - 1))]

    def _copy(self, original: Any) -> Any:
        if isinstance(original, fb.QuantizedTensor):
            parts = {name: self._copy(part) for name, part in original._parts.items()}
            return _tensor.assemble(original._layout, parts)
        adapter, array = _arrays.accept("", original)
        return adapter.copy(array, adapter.dtype(array))

    def check(self, name: str, found: Array, expected: Array, tolerance: float) -> float:
        """Raises unless the relative error is within the tolerance, and returns it."""
        found, expected = self.floats(found), self.floats(expected)
        error = (float(((found - expected) ** 2).sum()) / (float((expected**2).sum()) or 1)) ** 0.5
        if not error <= tolerance:
            raise fb.FewbitsError(f"{name} is wrong: error {error:.1e}, above {tolerance:.0e}")
        return float(error)

    def time(self, call: Callable[[Any], object], data: list[Any], *, eager: bool = False) -> float:
        """Microseconds per call(item). On a GPU only `eager` counts the host's time."""
        calls = [functools.partial(call, item) for item in data]
        if self._graph_timer and not eager:
            return self._graph_timer(calls)
        seconds = 0.005 if self.quick else 0.05 if self.on_gpu else 0.3
        # A GPU idles while a pass starts and ends, which would show in a short one.
        each_pass = 0.02 if self.on_gpu and not self.quick else 0.002
        return timers.by_clock(calls, self.synchronize, seconds, each_pass)

    def synchronize(self) -> None:
        if self.on_gpu:
            memory.synchronize(self.backend, self.adapter.stream(self.device))

    def floor(self, nbytes: int) -> float:
        """Microseconds to only read this many bytes."""
        # Memory that was never written may all be one page of zeros.
        blocks = self.copies(self.random((-(-nbytes // 4),), FLOAT32))
        sink = self.adapter.empty((4,), UINT8, self.device)
        sink_at = self.adapter.address(sink)

        def read(address: int) -> None:
            stream = self.adapter.stream(self.device) if self.on_gpu else 0
            memory.read(self.backend, address, nbytes, sink_at, stream)

        return self.time(read, [self.adapter.address(block) for block in blocks])

    def for_bitsandbytes(self, q: fb.QuantizedTensor) -> tuple[Array, Any]:
        """The codes and the QuantState of a 4-bit tensor."""
        tensors = _tensor.moved(q, self.device, _torch_adapter()).to_dict("w")
        codes = tensors.pop("w")
        return codes, self.bnb.functional.QuantState.from_dict(tensors, codes.device)
