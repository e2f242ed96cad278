"""The containers that other tools write. docs/published.md lists them.

Each module has three functions:

    check(settings)          refuses by name what fewbits does not read
    weights(entries)         each quantized weight's name, and the stem of its keys
    recipe(layer, settings)  checks one weight's keys, and describes how they become its parts
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fewbits._containers.published import (
    awq,
    compressed_tensors,
    fp8,
    gguf,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
)
from fewbits._containers.published.recipe import Layer, Recipe, Settings, Tensors, unserved
from fewbits._dtypes import DType
from fewbits._errors import FormatError

_AUTO_ROUND = "auto-round"
_CONTAINERS: dict[str, ModuleType] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "fp8": fp8,
    "mxfp8": fp8,
    "mxfp4": gpt_oss,
    "mlx": mlx,
    "gguf": gguf,
}
METHODS = (*_CONTAINERS, _AUTO_ROUND)

_AUTO_ROUND_PACKINGS = {
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_gptq": {"quant_method": "gptq", "checkpoint_format": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
}
# Activations and the KV cache stay in floats here, so their scales are not needed.
_OF_ACTIVATIONS = re.compile(
    r".*[._]((input|output)_(scale|global_scale|zero_point)|activation_scale)"
    r"|.*attn\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)"
)
OF_INPUTS = re.compile(r".*\.(pre_quant_scale|(act|act_fn|gelu_impl|gelu|activation_fn)\.scales)")
_OF_WEIGHTS = re.compile(
    r"(.*\.)?(qweight|qzeros|weight_packed|weight_global_scale|\w*weight_scale(_inv|_2)?"
    r"|\w+_proj_(blocks|scale_inv))"
)


def method_of(settings: Settings) -> str:
    """MLX names none, nor do ModelOpt's older configs."""
    if method := settings.get("quant_method"):
        return str(method).lower()
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else "mlx" if "bits" in settings else "unnamed"


def checked(settings: Settings) -> Settings:
    """The settings in their container's own terms, once it is known to serve them."""
    method = method_of(settings)
    if method not in METHODS:
        known = ", ".join(("bitsandbytes", *METHODS))
        raise unserved(f"the quant_method {method!r}", f"It reads {known}: use one of those")
    settings = {**settings, "quant_method": method}
    if method == _AUTO_ROUND:
        packing = str(settings.get("packing_format") or settings.get("backend") or "auto_round")
        if packing not in _AUTO_ROUND_PACKINGS:
            advice = f"Export the model as one of {', '.join(_AUTO_ROUND_PACKINGS)}"
            raise unserved(f"AutoRound's packing_format {packing!r}", advice)
        if not str(settings.get("data_type", "int")).startswith("int"):
            raise unserved(f"AutoRound's data_type {settings['data_type']!r}, only int")
        kept = {name: settings[name] for name in ("bits", "group_size") if name in settings}
        settings = kept | {"dynamic": settings.get("extra_config")} | _AUTO_ROUND_PACKINGS[packing]
    _CONTAINERS[method_of(settings)].check(settings)
    return settings


def recipes(
    tensors: Tensors, settings: Settings, dtype: DType
) -> tuple[dict[str, Recipe], list[str]]:
    """The recipe of each quantized weight, and the keys of the other tensors."""
    settings = checked(settings)
    method = settings["quant_method"]
    container, found = _CONTAINERS[method], {}
    for name, stem in container.weights(tensors.entries).items():
        try:
            found[name] = container.recipe(Layer(tensors, stem, dtype), settings)
        except ValueError as error:  # of a shape that the format cannot have
            raise FormatError(f"{name!r}: {error}") from None
        if name in tensors.entries and name not in found[name].keys:
            raise FormatError(f"{name!r} is stored twice: quantized, and as it is")
    used = {key for recipe in found.values() for key in recipe.keys}
    rest = {
        key: entry
        for key, entry in tensors.entries.items()
        if key not in used and not _OF_ACTIVATIONS.fullmatch(key)
    }
    refuse_strays(rest, f"says {method}, which does not account for it")
    if not found and container is not gguf:
        raise FormatError(
            f"the config disagrees with the tensors: it says {method}, but none is stored so. "
            "Remove its quantization_config if the model is not quantized"
        )
    return found, list(rest)


def refuse_strays(entries: Mapping[str, Any], config_does: str) -> None:
    """Taken for plain tensors, the pieces of a quantized weight would give a wrong model."""
    for key, entry in entries.items():
        is_codes = key.endswith(".weight") and entry.dtype in ("U32", "U8", "I8", "F8_E4M3")
        if is_codes or _OF_WEIGHTS.fullmatch(key):
            raise FormatError(
                f"the config disagrees with the tensors: {key!r} is part of a quantized weight, "
                f"but the config {config_does}. Restore the files that came with the weights"
            )
