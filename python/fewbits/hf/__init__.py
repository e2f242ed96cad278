"""fewbits as a quantization method of transformers and diffusers. Importing this registers it."""

import importlib

from fewbits import _patches
from fewbits.hf import _exl3, _takeover, _version  # noqa: F401
from fewbits.hf._config import FewbitsConfig
from fewbits.hf._loading import from_pretrained
from fewbits.hf._optimize import explain, optimize
from fewbits.hf._takeover import install


def _register_with_diffusers(_: object) -> None:
    importlib.import_module("fewbits.hf._diffusers")


_patches.when_imported("diffusers.quantizers.auto", _register_with_diffusers)
_patches.when_imported("diffusers.loaders.single_file_model", _takeover.wrap_single_files)

__all__ = ["FewbitsConfig", "explain", "from_pretrained", "install", "optimize"]
