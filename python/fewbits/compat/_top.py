"""The top level of `bitsandbytes`."""

from fewbits.compat._finder import VERSION
from fewbits.compat._matmul import MatmulLtState, matmul, matmul_4bit

__all__ = [
    "MatmulLtState",
    "__version__",
    "features",
    "matmul",
    "matmul_4bit",
    "supported_torch_devices",
]

__version__ = VERSION
features = {"multi_backend"}
supported_torch_devices = {"cpu", "cuda"}
