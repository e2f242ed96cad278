"""MLX: a row is a stream of codes in 32-bit words. Embeddings and heads are quantized too."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fewbits._containers.published import integers, scaled
from fewbits._containers.published.recipe import (
    Layer,
    Recipe,
    Settings,
    layers_with,
    stated,
    unserved,
)
from fewbits._containers.published.settings import overrides_in, require_known
from fewbits._formats.catalog import CATALOG

_KEYS = ("bits", "group_size", "mode")
_FLOAT_MODES = {"mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}  # bits and group size


def check(settings: Settings) -> None:
    # A layer's name keys its own settings, or whether it has the model's.
    layers = [
        key
        for key, value in settings.items()
        if isinstance(value, dict) or (value is True and ("." in key or key == "lm_head"))
    ]
    require_known("MLX", settings, (*_KEYS, *layers))
    for group in overrides_in(settings):
        require_known("MLX", group, _KEYS)
    for group in (settings, *overrides_in(settings)):
        if group.get("mode", "affine") not in ("affine", *_FLOAT_MODES):
            raise unserved(f"MLX's mode {group['mode']!r}")
    stated(settings, settings, "group_size")
    for bits in stated(settings, settings, "bits"):
        if f"uint{bits}" not in CATALOG:
            raise unserved(f"MLX's weights of {bits} bits")


def weights(keys: Collection[str]) -> dict[str, str]:
    return layers_with(keys, "scales")


def recipe(layer: Layer, settings: Settings) -> Recipe:
    own: dict[str, Any] = dict(settings)
    if isinstance(override := settings.get(layer.key("").removesuffix(".")), dict):
        own |= {"mode": "affine"} | override  # MLX's default, not the model's
    (bits,), (size,) = stated(own, None, "bits"), stated(own, None, "group_size")
    *rows, width = layer.shape("weight", "U32", ranks=(2, 3))
    *_, groups = layer.shape("scales", ranks=(len(rows) + 1,))
    layer.require("scales", (*rows, groups))
    shape, mode = (*rows, groups * size), own.get("mode", "affine")
    if 32 * width != shape[-1] * bits or _FLOAT_MODES.get(mode, (bits, size)) != (bits, size):
        said = [f"{mode} with {bits} bits in groups of {size}"]
        raise layer.disagreement("weight", f"{32 * width / groups:g} bits to a group", said)
    parts = {"scales": layer.part("scales")}
    if mode in _FLOAT_MODES:
        layer.dtype("scales", *scaled.E8M0, "F8_E4M3")
        format = CATALOG[mode].variant(nested=None)
    else:
        format = CATALOG[f"uint{bits}"].variant(blocksize=size, scales=layer.number("scales"))
        layer.require("biases", (*rows, groups), layer.dtype("scales"))
        parts["mins"] = layer.part("biases")
    parts |= integers.unpacked(layer.part("weight"), shape, bits, format)
    return layer.recipe(format, shape, parts)
