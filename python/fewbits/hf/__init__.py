"""fewbits as a quantization method of transformers. Importing this module registers it."""

from fewbits.hf import _version  # noqa: F401
from fewbits.hf._config import FewbitsConfig
from fewbits.hf._loading import from_pretrained
from fewbits.hf._optimize import explain, optimize
from fewbits.hf._takeover import install

__all__ = ["FewbitsConfig", "explain", "from_pretrained", "install", "optimize"]
