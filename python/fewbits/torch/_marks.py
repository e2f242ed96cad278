"""What tells transformers and PEFT that a model is quantized."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fewbits import _selection
from fewbits._containers import keys
from fewbits._formats.layout import GGUF_FORMATS, Layout
from fewbits._selection import saved
from fewbits.torch._bitsandbytes.parameters import Params4bit
from fewbits.torch._experts import IMPLEMENTATION
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._subclass import Packed, QuantizedWeight

# How transformers knows these layers, and the attributes that it puts on a model that has them.
_METHODS = ("bitsandbytes", "fewbits")
_MARKS = ("quantization_method", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit")


def float_dtype(model: nn.Module) -> torch.dtype | None:
    """That of its first weight of floats. A quantized one may never have been cast with it."""
    for name, parameter in model.named_parameters():
        is_codes = isinstance(parameter, (Params4bit, QuantizedWeight))
        is_codes = is_codes or not parameter.is_floating_point()
        if not is_codes and "lora_" not in name:
            return parameter.dtype
    return None


def record(model: Any, recipe: _selection.Recipe) -> None:
    """So that they save and adapt it rightly."""
    is_of_transformers = hasattr(getattr(model, "config", None), "to_dict")
    if not (is_of_transformers or hasattr(model, "register_to_config")) or not hasattr(
        model, "save_pretrained"
    ):
        return
    modules = dict(model.named_modules())
    if recipe.is_bitsandbytes:
        floats = [name for name, module in modules.items() if _selection.is_linear(module)]
        dtype = str(float_dtype(model) or torch.float32).removeprefix("torch.")
        settings = saved.of_bitsandbytes(recipe, dtype, floats)
    else:
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        layers = (name for name, each in modules.items() if isinstance(each, QuantizedLinear))
        weights = [f"{name.removeprefix(prefix)}.weight" for name in layers]
        settings = saved.of_fewbits(recipe, weights)
        if recipe.format in GGUF_FORMATS:
            settings = saved.of_packed(recipe.format, recipe.bits, weights=weights)
    if hasattr(model, "register_to_config"):  # diffusers, whose config is frozen
        model.register_to_config(quantization_config=settings)
    else:
        model.config.quantization_config = settings
    if not recipe.is_bitsandbytes:
        return
    held = (m._held() for m in model.modules() if isinstance(m, QuantizedLinear))
    if len({Layout.from_text(each.layout).is_llm_int8 for each in held if each is not None}) > 1:
        model.save_pretrained = _refuse_to_save
    # Seeing this flag, both libraries import bitsandbytes.
    if recipe.storage != "uint8" and stand_in_is_installed():
        model.is_loaded_in_4bit = True


def stand_in_is_installed() -> bool:
    finder = sys.modules.get("fewbits.compat._finder")
    return finder is not None and bool(finder.is_installed())


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ValueError(
        "save_pretrained: the model has both 4-bit and int8 layers, which no config of "
        "bitsandbytes can describe, so it would not load. Use one format, or save its state_dict()"
    )


def forget(module: Any) -> None:
    """Removes transformers' marks of a quantized model."""
    own = vars(module)
    if own.get("save_pretrained") is _refuse_to_save:
        del own["save_pretrained"]
    if "quantization_config" in (frozen := own.get("_internal_dict", ())):  # diffusers' config
        kept = {key: value for key, value in frozen.items() if key != "quantization_config"}
        own["_internal_dict"] = type(frozen)(kept)
    settings = getattr(own.get("config"), "__dict__", {})
    if _method_in(settings) in _METHODS:
        del settings["quantization_config"]
    choose = getattr(type(module), "get_correct_experts_implementation", None)
    if choose is not None and module.config._experts_implementation == IMPLEMENTATION:
        module.config._experts_implementation = choose(module, None)
    if own.get("quantization_method", _METHODS[0]) in _METHODS:
        if own.pop("hf_quantizer", None) is not None:
            own.pop("_weight_conversions", None)
        for name in _MARKS:
            own.pop(name, None)


def _method_in(settings: Mapping[str, Any]) -> Any:
    config = settings.get("quantization_config")
    return getattr(config, "__dict__", config or {}).get("quant_method")


def guard_codes(untie: Any, state: dict[str, Any], model: Any) -> Any:
    """The last step of `save_pretrained` that sees both the model and what is to be written."""
    state = untie(state, model)
    if _method_in(vars(model.config)) == "bitsandbytes":
        return state
    own = model.named_parameters(remove_duplicate=False)
    shapes = {n: p.shape for n, p in own if isinstance(getattr(p, "_local_tensor", p), Packed)}
    names = (name for name in keys.quantized_names(state) if name in state and name in shapes)
    return state | {name: keys.guarded(state[name], shapes[name]) for name in names}


def memory_footprint(count: Any, model: nn.Module, *arguments: Any, **options: Any) -> int:
    """transformers and diffusers count a quantized weight as the floats that it stands for."""
    weights = (each for each in model.parameters() if isinstance(each, QuantizedWeight))
    saved = sum(weight.numel() * weight.element_size() - weight.nbytes for weight in weights)
    return int(count(model, *arguments, **options)) - saved


def untie(model: nn.Module) -> None:
    """Once the head has a weight of its own, or loading would take the embedding's."""
    for module in model.modules():
        if getattr(vars(module).get("config"), "tie_word_embeddings", False):
            vars(module)["config"].tie_word_embeddings = False
