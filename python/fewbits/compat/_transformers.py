"""Optimizes the models that transformers loads on the stand-in, once transformers is imported."""

from __future__ import annotations

import importlib
from typing import Any

from fewbits import _patches


def install() -> None:
    _patches.patch("transformers.quantizers.base", "HfQuantizer.postprocess_model", _postprocess)
    _patches.patch("transformers.quantizers.base", "HfQuantizer.dequantize", _dequantize)
    # No other package can load fewbits' own checkpoints.
    _patches.patch(
        "transformers.quantizers.auto", "AutoHfQuantizer.supports_quant_method", _supports
    )
    _patches.patch("diffusers.quantizers.auto", "DiffusersAutoQuantizer.from_dict", _supports)
    # These may import bitsandbytes, and so fewbits.torch, which extends them.
    for name in (
        "accelerate.hooks",
        "accelerate.utils.fsdp_utils",
        "peft",
        "transformers.modeling_utils",
        "diffusers.models.modeling_utils",
    ):
        _patches.watch(name)


def _supports(supports: Any, settings: Any) -> Any:
    if isinstance(settings, dict) and settings.get("quant_method") == "fewbits":
        importlib.import_module("fewbits.hf")  # which registers the method
    return supports(settings)


def _postprocess(postprocess: Any, self: Any, model: Any, **options: Any) -> Any:
    result = postprocess(self, model, **options)
    if self.quantization_config.quant_method == "bitsandbytes":
        from fewbits.hf._optimize import optimize_by_default

        if self.pre_quantized:
            _keep_floats(model)
        _wrap_head(model)
        optimize_by_default(model)
    return result


def _wrap_head(model: Any) -> None:
    """A list of skipped layers may leave it out. Losses multiply by its weight themselves."""
    from fewbits.torch import _marks, _surgery, _weights

    head = model.get_output_embeddings()
    if head is not None and _weights.has_codes(head) and not head.weight.is_meta:
        _surgery.make_native(head, _marks.float_dtype(model))


def _dequantize(dequantize: Any, self: Any, model: Any, dtype: Any = None) -> Any:
    """transformers would pass over the layers that are no longer bitsandbytes'."""
    from fewbits.torch import QuantizedWeight, dequantize_model

    is_theirs = self.quantization_config.quant_method == "bitsandbytes"
    if is_theirs and any(isinstance(each, QuantizedWeight) for each in model.parameters()):
        return dequantize_model(model, dtype)
    return dequantize(self, model, dtype)


def _keep_floats(model: Any) -> None:
    """A list of skipped layers misses those that transformers renames as it loads."""
    from torch import nn

    from fewbits.torch import Linear4bit, Linear8bitLt, _surgery

    for layer in model.modules():
        is_plain = (
            isinstance(layer, (Linear4bit, Linear8bitLt)) and type(layer.weight) is nn.Parameter
        )
        if is_plain and layer.weight.is_floating_point() and not layer.weight.is_meta:
            _surgery.decode(layer, None)
            _surgery.restore_class(layer)
