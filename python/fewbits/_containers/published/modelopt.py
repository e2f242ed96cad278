"""NVIDIA's Model Optimizer: NVFP4 and FP8."""

from __future__ import annotations

from collections.abc import Collection

from fewbits._containers.published import scaled
from fewbits._containers.published.recipe import Layer, Recipe, Settings, layers_with, unserved
from fewbits._containers.published.settings import overrides_in, require_known

_OF_A_LAYER = ("quant_algo", "group_size", "pre_quant_scale")
_NVFP4 = ("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_MIXED = "MIXED_PRECISION"
_BLOCKS = (scaled.TENSOR, scaled.CHANNEL, (128, 128), (1, 32))


def _algorithms(settings: Settings) -> list[object]:
    layers = settings.get("quantized_layers")
    if settings.get("quant_algo") != _MIXED:
        return [str(settings.get("quant_algo")).upper()]
    if not isinstance(layers, dict):
        return [*_NVFP4, *_FP8]
    return [str(layer.get("quant_algo")).upper() for layer in overrides_in(layers)]


def check(settings: Settings) -> None:
    # Its config_groups say the same again, for readers of compressed-tensors.
    require_known("ModelOpt", settings, (*_OF_A_LAYER, "quantized_layers", "config_groups"))
    for group in overrides_in(settings.get("quantized_layers")):
        require_known("ModelOpt", group, _OF_A_LAYER)
    for algorithm in _algorithms(settings):
        if algorithm not in (*_NVFP4, *_FP8):
            raise unserved(f"ModelOpt's quant_algo {algorithm!r}, only NVFP4 and FP8")


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, "weight_scale", "weight_scale_2")


def recipe(layer: Layer, settings: Settings) -> Recipe:
    kinds = _NVFP4 if layer.dtype("weight") == "U8" else _FP8
    algorithms = _algorithms(settings)
    if not any(algorithm in kinds for algorithm in algorithms):
        raise layer.disagreement("weight", f"{layer.dtype('weight')} codes", algorithms)
    if kinds is _FP8:
        return scaled.fp8(layer, "weight", "weight_scale", _BLOCKS)
    stated = (settings, *overrides_in(settings.get("quantized_layers")))
    sizes = [size for size in (16, 32) if any(g.get("group_size") == size for g in stated)]
    if not sizes and settings.get("group_size") is not None and len(algorithms) == 1:
        raise layer.disagreement("weight", "NVFP4's groups of 16 or 32", [settings["group_size"]])
    return scaled.nvfp4(layer, "weight", "weight_scale", "weight_scale_2", sizes=sizes or (16, 32))
