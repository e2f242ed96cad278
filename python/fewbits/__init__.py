"""4- and 8-bit weights and optimizers for neural networks.

Importing the package imports no framework and loads no native library.
"""

import importlib
from types import ModuleType

from fewbits._arrays import DeviceArray, to_device
from fewbits._errors import BackendError, FewbitsError, FormatError
from fewbits._files import load, save
from fewbits._files.loading import load_model
from fewbits._loader import backends, set_num_threads
from fewbits._ops.codec import dequantize, embedding, quantize
from fewbits._ops.products import grouped_linear, grouped_matmul, linear, matmul
from fewbits._tensor import QuantizedTensor, concatenate

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "DeviceArray",
    "FewbitsError",
    "FormatError",
    "QuantizedTensor",
    "backends",
    "concatenate",
    "dequantize",
    "embedding",
    "grouped_linear",
    "grouped_matmul",
    "linear",
    "load",
    "load_model",
    "matmul",
    "quantize",
    "save",
    "set_num_threads",
    "to_device",
]

_SUBMODULES = ("compat", "hf", "int8", "jax", "optim", "torch")


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
