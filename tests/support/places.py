"""A place is a backend together with the library and device of the arrays given to it."""

import dataclasses
import importlib
import importlib.util

import fewbits as fb
import numpy as np
import pytest
from fewbits import _arrays
from fewbits._arrays import device_array
from fewbits._loader import cuda, selection


@dataclasses.dataclass(frozen=True)
class Place:
    backend: str  # a name from fb.backends()
    library: str  # numpy, torch, cupy, dpctl, dpnp or fewbits (DeviceArray)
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

    def rounds_to(self, activations):
        """Whether it should have kernels for that type."""
        if not self.backend.startswith("cuda"):
            return not self.on_gpu
        return cuda.driver().gpus[0].capability >= {"int8": 75, "fp8": 89}[activations]

    def require(self, need):
        need("dpctl.tensor" if self.library == "dpctl" else self.library)
        if not self.adapter.serves(self.device):
            pytest.skip(f"this build of {self.library} cannot use {self.device}")

    def put(self, array):
        """A copy of a NumPy array, here."""
        if self.library in ("dpctl", "dpnp") and np.asarray(array).dtype.name == "bfloat16":
            pytest.skip(f"{self.library} has no bfloat16")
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

    def hold(self, tensors, name="w"):
        """A quantized tensor here, from checkpoint keys held by NumPy."""
        placed = {key: self.put(array) for key, array in tensors.items()}
        return fb.QuantizedTensor.from_dict(placed, name)

    def fenced(self, array, margin=1024):
        """The array amid poison, and a function that asserts that the poison is still there."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        whole = self.put(np.pad(data, margin, constant_values=255))
        if self.library == "fewbits":
            address = self.adapter.address(whole) + margin
            inner = device_array.wrap(whole, address, array.shape, array.dtype, self.device)
        else:
            inner = self.adapter.view(whole[margin:-margin], array.shape, array.dtype)

        def check():
            now = self.get(whole)
            assert (now[:margin] == 255).all(), "memory before the array was written"
            assert (now[-margin:] == 255).all(), "memory after the array was written"

        return inner, check


def _is_wanted(name):
    """FEWBITS_BACKEND narrows the families that it names. The rest stay, as references."""
    entries = [e for e in selection._entries() if name.startswith(selection._family_of(e))]
    return not entries or any(selection._allows(entry, name) for entry in entries)


_usable = [b.name for b in fb.backends() if b.available and _is_wanted(b.name)]
_cpus = [name for name in _usable if name.startswith("cpu")]
_xpus = [name for name in _usable if name.startswith("xpu")]
_gpus = [name for name in _usable if name not in _cpus + _xpus]
_gpu_library = "torch" if importlib.util.find_spec("torch") else "fewbits"
_first_gpu = {name: name.rstrip("0123456789.") + ":0" for name in _gpus}

CPU_PLACES = [Place(name, "numpy", "cpu") for name in _cpus]
BACKEND_PLACES = CPU_PLACES + [Place(name, _gpu_library, _first_gpu[name]) for name in _gpus]
# A SYCL device may be the CPU, which PyTorch does not use. DeviceArrays work on any.
BACKEND_PLACES += [Place(name, "fewbits", "xpu:0") for name in _xpus]
XPU_PLACES = [
    Place(name, library, "xpu:0")
    for name in _xpus
    for library in ("torch", "dpctl", "dpnp", "fewbits")
]
GPU_PLACES = [
    Place(name, library, _first_gpu[name])
    for name in _gpus[:1]
    for library in ("torch", "cupy", "fewbits")
]
PLACES = [
    *CPU_PLACES,
    *(Place(name, "torch", "cpu") for name in _cpus[:1]),
    *GPU_PLACES,
    *XPU_PLACES,
    *(Place(name, "numpy", "cpu") for name in _gpus + _xpus),
]
# Marks for tests that take a GPU by themselves, where there is one.
ALSO_ON_GPU = [pytest.mark.gpu] if _gpus else []
