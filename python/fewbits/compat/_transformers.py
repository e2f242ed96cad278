"""Optimizes the models that transformers loads on the stand-in, once transformers is imported."""

from __future__ import annotations

from typing import Any

from fewbits import _patches


def install() -> None:
    _patches.patch("transformers.quantizers.base", "HfQuantizer.postprocess_model", _postprocess)
    # These may import bitsandbytes, and so fewbits.torch, which extends them.
    for name in ("accelerate.hooks", "peft", "transformers.modeling_utils"):
        _patches.watch(name)


def _postprocess(postprocess: Any, self: Any, model: Any, **options: Any) -> Any:
    result = postprocess(self, model, **options)
    if self.quantization_config.quant_method == "bitsandbytes":
        from fewbits.hf._optimize import optimize_by_default

        optimize_by_default(model)
    return result
