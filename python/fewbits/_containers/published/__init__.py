"""The containers that other tools write. docs/published.md lists them.

Each module has three functions:

    check(settings)          refuses by name any key or value that fewbits does not read
    weights(entries)         each quantized weight's name, and the stem of its keys
    recipe(layer, settings)  checks one weight's keys, and describes how they become its parts
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fewbits._containers.published import (
    auto_round,
    awq,
    compressed_tensors,
    exl3,
    fp8,
    gguf,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
    own,
)
from fewbits._containers.published.recipe import (
    FLOAT_TYPES,
    Layer,
    Recipe,
    Settings,
    Tensors,
    unserved,
)
from fewbits._containers.published.settings import OF_THE_KV_CACHE, is_set, word
from fewbits._dtypes import DType
from fewbits._errors import FormatError

_AUTO_ROUND = "auto-round"
OWN_METHODS = ("bitsandbytes", "fewbits")  # whose keys describe themselves
_CONTAINERS: dict[str, ModuleType] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8"), fp8),
    "mxfp4": gpt_oss,
    "mlx": mlx,
    "gguf": gguf,
    exl3.METHOD: exl3,
}
METHODS = (*_CONTAINERS, _AUTO_ROUND)
_SPELLINGS = {
    **dict.fromkeys(("auto_round", "autoround", "intel/auto-round"), _AUTO_ROUND),
    **dict.fromkeys(("compressed_tensors", "sparseml"), "compressed-tensors"),
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), "modelopt"),
    "bits_and_bytes": "bitsandbytes",
}

# No weight's values depend on these. `static_input_scale` reads the one that a product can use.
_OF_ACTIVATIONS = re.compile(
    r"(.*)[._](?:(?:input|output)_(?:scale|global_scale|zero_point|scale_ub)|activation_scale)"
)
_OF_THE_KV_CACHE = re.compile(r".*attn\.(\w+\.)?(q|k|v|kv|prob)_(scale|zero_point|bias)")
OF_INPUTS = re.compile(r".*\.(pre_quant_scale|(act|act_fn|gelu_impl|gelu|activation_fn)\.scales)")
_OF_WEIGHTS = re.compile(
    r"(.*\.)?(qweight|qzeros|trellis|weight_packed|weight_global_scale|\w*weight_scale(_inv|_2)?"
    r"|\w+_proj_(blocks|scale_inv))"
)


def method_of(settings: Settings) -> str:
    """MLX names none, nor do ModelOpt's older configs."""
    if method := settings.get("quant_method") or settings.get("method"):
        return _SPELLINGS.get(word(method), word(method))
    if "config_groups" in settings and "quant_algo" not in settings:
        return "compressed-tensors"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else "mlx" if "bits" in settings else "unnamed"


def checked(settings: Settings) -> Settings:
    """The settings in their container's own terms, once it is known to serve them."""
    method = method_of(settings)
    if method not in (*METHODS, *OWN_METHODS):
        known = ", ".join(("bitsandbytes", *METHODS))
        raise unserved(f"the quant_method {method!r}", f"It reads {known}: use one of those")
    settings = {**settings, "quant_method": method}
    if method == _AUTO_ROUND:
        settings = auto_round.translated(settings)
    _CONTAINERS.get(settings["quant_method"], own).check(settings)
    return settings


def recipes(
    tensors: Tensors, settings: Settings, dtype: DType
) -> tuple[dict[str, Recipe], list[str]]:
    """The recipe of each quantized weight, and the keys of the other tensors."""
    has_kv_scales = any(is_set(settings.get(key)) for key in OF_THE_KV_CACHE.split())
    settings = checked(settings)
    method = settings["quant_method"]
    container, found = _CONTAINERS.get(method, own), {}
    for name, stem in container.weights(tensors.entries).items():
        try:
            found[name] = container.recipe(Layer(tensors, stem, dtype), settings)
        except ValueError as error:  # of a shape that the format cannot have
            raise FormatError(f"{name!r}: {error}") from None
        if name in tensors.entries and name not in found[name].keys:
            raise FormatError(f"{name!r} is stored twice: quantized, and as it is")
    used = {key for recipe in found.values() for key in recipe.keys}
    rest = {key: entry for key, entry in tensors.entries.items() if key not in used}
    if container is own:
        return found, list(rest)
    layers = {name.removesuffix(".weight") for name in found}
    for key in list(rest):
        is_of_a_layer = (match := _OF_ACTIVATIONS.fullmatch(key)) and match[1] in layers
        if is_of_a_layer or (has_kv_scales and _OF_THE_KV_CACHE.fullmatch(key)):
            del rest[key]
    refuse_strays(rest, f"says {method}, which does not account for it")
    if not found and container is not gguf:
        raise FormatError(
            f"the config disagrees with the tensors: it says {method}, but none is stored so. "
            "Remove its quantization_config if the model is not quantized"
        )
    return found, list(rest)


def static_input_scale(tensors: Any, name: str, recipe: Recipe) -> float:
    """That of a weight in 8 bits, if it is one number and has no zero point. Else 0."""
    scale, zero = (name.removesuffix("weight") + f"input_{end}" for end in ("scale", "zero_point"))
    entry = tensors.entries.get(scale)
    if entry is None or recipe.layout.spec.codes not in ("int8", "e4m3"):
        return 0.0
    if entry.dtype not in FLOAT_TYPES or math.prod(entry.shape) != 1:
        return 0.0
    value = float(tensors[scale].item())
    is_shifted = zero in tensors.entries and tensors[zero].astype("float32").any()
    return value if 0 < value < math.inf and not is_shifted else 0.0


def strays(entries: Mapping[str, Any]) -> list[str]:
    """The keys that can only be pieces of a quantized weight."""
    return [
        key
        for key, entry in entries.items()
        if _OF_WEIGHTS.fullmatch(key)
        or (key.endswith((".weight", "_proj")) and entry.dtype in ("U32", "U8", "I8", "F8_E4M3"))
    ]


def refuse_strays(entries: Mapping[str, Any], config_does: str) -> None:
    """Taken for plain tensors, they would give a wrong model."""
    for key in strays(entries):
        raise FormatError(
            f"the config disagrees with the tensors: {key!r} is part of a quantized weight, but "
            f"the config {config_does}. Restore the files that came with the weights"
        )
