"""Optimizes the models that transformers loads on the stand-in, once transformers is imported."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from fewbits import _patches


def install() -> None:
    _patches.when_imported("transformers.quantizers.base", _extend)
    # These may import bitsandbytes, and so fewbits.torch, which extends them.
    _patches.watch("peft")
    _patches.watch("trl.trainer.utils")


def _extend(module: ModuleType) -> None:
    _patches.wrap(module.HfQuantizer, "postprocess_model", _postprocess)


def _postprocess(postprocess: Any, self: Any, model: Any, **options: Any) -> Any:
    result = postprocess(self, model, **options)
    if self.quantization_config.quant_method == "bitsandbytes":
        try:
            from fewbits.hf._optimize import optimize_by_default
        except ImportError:  # an older transformers keeps its own loop
            return result
        optimize_by_default(model)
    return result
