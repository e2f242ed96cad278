"""A place is a backend together with the library and device of the arrays given to it."""

import dataclasses
import importlib
import importlib.util

import fewbits as fb
import numpy as np
import pytest
from fewbits import _arrays


@dataclasses.dataclass(frozen=True)
class Place:
    backend: str  # a name from fb.backends()
    library: str  # numpy, torch, cupy or fewbits (DeviceArray)
    device: str  # of the arrays; "cpu" with a GPU backend means that each call copies them

    @property
    def on_gpu(self):
        return not self.backend.startswith("cpu")

    @property
    def id(self):
        return f"{self.backend}-{self.library}"

    @property
    def setting(self):
        """The FEWBITS_BACKEND in force. Beside device arrays, host arrays stay on the CPU."""
        return self.backend if self.device == "cpu" else f"{self.backend},cpu"

    @property
    def adapter(self):
        if self.library in ("numpy", "fewbits"):
            return _arrays.default_adapter(self.device)
        return importlib.import_module(f"fewbits._arrays.{self.library}_adapter").ADAPTER

    def require(self, need):
        need(self.library)
        if not self.adapter.serves(self.device):
            pytest.skip(f"this build of {self.library} cannot use {self.device}")

    def put(self, array):
        """A copy of a NumPy array, here."""
        return self.adapter.from_numpy(np.array(array, order="C"), self.device)

    def get(self, array):
        """A NumPy copy of an array, which must be of this place's library and device."""
        assert _arrays.adapter_of(array) is self.adapter, type(array)
        assert self.adapter.device(array) == self.device
        return _arrays.to_numpy(array).copy()

    def stored(self, q, name="w"):
        """The checkpoint keys of a quantized tensor, as NumPy arrays."""
        assert q.device == self.device
        return {key: _arrays.to_numpy(array) for key, array in q.to_dict(name).items()}

    def poisoned(self, shape, dtype):
        """An output with every bit set, which is NaN in each float type."""
        dtype = np.dtype(dtype)
        return self.put(np.full(shape, -1, f"i{dtype.itemsize}").view(dtype))


_usable = [backend.name for backend in fb.backends() if backend.available]
_cpus = [name for name in _usable if name.startswith("cpu")]
_gpus = [name for name in _usable if name not in _cpus]
_gpu_library = "torch" if importlib.util.find_spec("torch") else "fewbits"

CPU_PLACES = [Place(name, "numpy", "cpu") for name in _cpus]
BACKEND_PLACES = CPU_PLACES + [Place(name, _gpu_library, "cuda:0") for name in _gpus]
GPU_PLACES = [
    Place(name, library, "cuda:0") for name in _gpus[:1] for library in ("torch", "cupy", "fewbits")
]
PLACES = [
    *CPU_PLACES,
    *(Place(name, "torch", "cpu") for name in _cpus[:1]),
    *GPU_PLACES,
    *(Place(name, "numpy", "cpu") for name in _gpus),
]
