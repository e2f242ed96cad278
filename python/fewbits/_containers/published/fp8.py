"""FP8 as DeepSeek and Qwen have it, and MXFP8. `weight_scale_inv` multiplies, despite its name."""

from __future__ import annotations

from collections.abc import Collection

from fewbits._containers.published import scaled
from fewbits._containers.published.recipe import Layer, Recipe, Settings, layers_with, unserved
from fewbits._containers.published.settings import require_known, word

_KEYS = ("weight_block_size", "fmt", "bits", "group_size", "sym")  # the last three are AutoRound's
_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_OF_EXPERTS = "_scale_inv"  # after the name of a stack of them


def _blocks(settings: Settings) -> list[scaled.Block]:
    if settings.get("quant_method") == "mxfp8":
        return [(1, 32)]
    if settings.get("weight_block_size") is None:
        return [scaled.TENSOR, scaled.CHANNEL]
    return [scaled.block(settings["weight_block_size"])]


def check(settings: Settings) -> None:
    if word(settings.get("fmt") or "e4m3") not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        raise unserved(f"FP8's fmt {settings['fmt']!r}, only e4m3")
    require_known("FP8", settings, _KEYS)
    _blocks(settings)


def weights(keys: Collection[str]) -> dict[str, str]:
    found = layers_with(keys, *_SCALES[:2])
    found |= {name: stem for name, stem in layers_with(keys, "scale").items() if name in keys}
    stacks = (key.removesuffix(_OF_EXPERTS) for key in keys if key.endswith(f"proj{_OF_EXPERTS}"))
    return found | {name: name for name in stacks}


def recipe(layer: Layer, settings: Settings) -> Recipe:
    if layer.has(_OF_EXPERTS):
        codes, scales = "", _OF_EXPERTS
    else:
        codes, scales = "weight", next(filter(layer.has, _SCALES))
    if layer.dtype(codes) == "I8" and layer.dtype(scales) in scaled.E8M0:
        return scaled.mxfp4(layer, codes, scales)
    return scaled.fp8(layer, codes, scales, _blocks(settings))
