"""Whole models: quantizing their linear layers, decoding them again, and merging LoRA."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fewbits import _checks
from fewbits._arrays.torch_adapter import torch_dtype
from fewbits._formats.layout import FOUR_BIT, Layout
from fewbits._ops import codec
from fewbits.torch import _functions, _parametrize
from fewbits.torch._bitsandbytes.linear import Device, Linear4bit, Linear8bitLt
from fewbits.torch._bitsandbytes.parameters import Int8Params, Params4bit
from fewbits.torch._bitsandbytes.state import QuantState, store
from fewbits.torch._module import QuantizedModule

Model = TypeVar("Model", bound=nn.Module)
# How transformers knows these layers, and the attributes that it puts on a model that has them.
_METHODS = ("bitsandbytes", "fewbits")
_MARKS = ("quantization_method", "is_quantized", "is_loaded_in_4bit", "is_loaded_in_8bit")


def quantize_model(
    model: Model,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    nested: bool = False,
    method: str = "absmax",
    threshold: float = 6.0,
    compute_dtype: torch.dtype | None = None,
    quant_storage: torch.dtype = torch.uint8,
    skip: Iterable[str] | None = None,
    device: Device = None,
) -> Model:
    """Replaces each nn.Linear and GPT-2 Conv1D of `model` with a quantized layer, in place.

    Layers whose weight is tied to another are left alone. So are those in `skip`, which holds
    dotted runs of a module's name, such as "down_proj" or "layers.0"; by default, the output head
    and the other layers that a transformers model keeps as floats. With `device`, each weight is
    quantized there and the model ends up there. After an error the model is as it was.
    """
    _checks.choice("quantize_model: format", format, (*FOUR_BIT, "int8"))
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model: model must be an nn.Module, not {type(model).__name__}")
    if _is_linear(model):
        raise ValueError(
            "quantize_model: a lone layer cannot be replaced; use nn.Sequential(layer)"
        )
    options: dict[str, Any] = {"blocksize": blocksize, "nested": nested, "method": method}

    def quantized(old: Any) -> nn.Module:
        values = old.weight.data if device is None else old.weight.data.to(device)
        values = values if isinstance(old, nn.Linear) else values.t()
        rows, cols = values.shape
        new: Any
        if format == "int8":
            new = Linear8bitLt(cols, rows, False, False, threshold, device="meta")
            new.weight = _int8_parameter(values, options)
        else:
            new = Linear4bit(
                cols, rows, False, compute_dtype, nested, format, quant_storage, "meta"
            )
            new.weight = _4bit_parameter(values, format, quant_storage, options)
        new.bias, new.source_cls = old.bias, type(old)
        return _take_over(new, old)

    replacements = {}
    for layer, name in _chosen(model, skip).items():
        try:
            replacements[layer] = quantized(layer)
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize_model: {name}: {error}") from None
    _replace(model, replacements)
    if replacements:
        _record(model, format, nested, threshold, compute_dtype, quant_storage)
    return model if device is None else model.to(device)


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turns every quantized layer and parameter of `model` back into floats, in place.

    With `dtype` the whole model is cast to it. Otherwise the weights get the dtype of the model's
    other parameters.
    """
    if isinstance(model, QuantizedModule):
        raise ValueError(
            "dequantize_model: a lone layer cannot be replaced; use nn.Sequential(layer)"
        )
    layers = [module for module in model.modules() if isinstance(module, QuantizedModule)]
    wanted = dtype or _float_dtype(model)
    _replace(model, {layer: _decoded(layer, wanted) for layer in layers})
    if dtype is not None:
        model.to(dtype)
    for module in list(model.modules()):
        _parametrize.decode_all(module)
        _forget(module)
    return model


def merge_lora(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Merges a PEFT model's active LoRA adapters into decoded weights, and returns the base model.

    PEFT's own merge_and_unload() quantizes each sum again, which rounds a light adapter away.
    `dtype` is that of dequantize_model. Like PEFT's, this merge consumes `model`.
    """
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or not any(isinstance(m, lora.LoraLayer) for m in model.modules()):
        raise TypeError("merge_lora: model must be a PEFT model with a LoRA adapter")
    merge: Any = model.merge_and_unload
    wrappers: list[Any] = [
        module
        for module in model.modules()
        if isinstance(module, lora.LoraLayer) and isinstance(module.base_layer, QuantizedModule)
    ]
    if any(wrapper.merged for wrapper in wrappers):
        raise ValueError("merge_lora: the adapter is already merged into the codes; load both anew")
    dequantize_model(model, dtype)
    for wrapper in wrappers:
        if not isinstance(wrapper.base_layer, nn.Embedding):
            # PEFT's wrappers of quantized layers differ from its plain one only in their methods.
            wrapper.__class__ = lora.Linear
            transposed = not isinstance(wrapper.base_layer, nn.Linear)
            wrapper.fan_in_fan_out = wrapper.is_target_conv_1d_layer = transposed
    merged: nn.Module = merge()
    return merged


def _is_linear(module: nn.Module) -> bool:
    # A subclass may compute something else, and nn.MultiheadAttention reads the weight of its own.
    kind = type(module)
    is_conv1d = kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    return kind is nn.Linear or is_conv1d


def _chosen(model: Any, skip: Iterable[str] | None) -> dict[nn.Module, str]:
    """The layers to quantize, each with a name."""
    names = list(model.named_modules(remove_duplicate=False))
    kept = set()
    if skip is None:
        kept.add(getattr(model, "get_output_embeddings", lambda: None)())
        patterns = list(getattr(model, "_keep_in_fp32_modules", None) or ())
    else:
        patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        matches = {module for name, module in names if f".{pattern}." in f".{name}."}
        if not matches and skip is not None:
            raise ValueError(f"quantize_model: skip has {pattern!r}, which names no module")
        kept |= matches
    owners = collections.Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    return {
        module: name
        for name, module in names
        if _is_linear(module) and module not in kept and owners[id(module.weight)] == 1
    }


def _4bit_parameter(
    values: Tensor, format: str, storage: torch.dtype, options: dict[str, Any]
) -> Params4bit:
    if values.is_meta:
        return Params4bit(
            values, False, None, options["blocksize"], options["nested"], format, storage
        )
    codes, state = QuantState._quantize(values, format, **options)
    return Params4bit(store(codes, storage), quant_state=state, bnb_quantized=True)


def _int8_parameter(values: Tensor, options: dict[str, Any]) -> Int8Params:
    if values.is_meta:
        return Int8Params(values, False)
    parts = codec.quantize(values, "int8", **options)._parts
    return Int8Params(parts["codes"], False, SCB=parts["scales"])


def _float_dtype(model: nn.Module) -> torch.dtype | None:
    for name, parameter in model.named_parameters():
        is_codes = isinstance(parameter, Params4bit) or not parameter.is_floating_point()
        if not is_codes and "lora_" not in name:
            return parameter.dtype
    return None


def _decoded(old: Any, dtype: torch.dtype | None) -> nn.Module:
    if old.weight.is_floating_point() and old.weight.shape == old._shape():
        values = old.weight.data.to(dtype)
    else:
        weight = old._parts()
        layout = Layout.from_text(weight.layout)
        original = torch.float32 if layout.is_llm_int8 else torch_dtype(layout.dtype)
        values = _functions.dequantize(weight, dtype or original)
    rows, cols = values.shape
    new: Any
    with torch.device("meta"):
        if isinstance(old, nn.Embedding):
            new = nn.Embedding(rows, cols, old.padding_idx)
        elif getattr(old, "source_cls", nn.Linear).__name__ == "Conv1D":
            new, values = old.source_cls(rows, cols), values.t().contiguous()
        else:
            new = nn.Linear(cols, rows)
    new.weight = nn.Parameter(values, requires_grad=old.weight.requires_grad)
    if not isinstance(old, nn.Embedding):
        new.bias = old.bias
    return _take_over(new, old)


def _take_over(new: nn.Module, old: nn.Module) -> nn.Module:
    """Gives a replacement the mode and hooks of the layer it replaces."""
    new.train(old.training)
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward", "_is_hf_")):
            vars(new)[name] = value
    if hasattr(old, "_hf_hook"):
        sys.modules["accelerate.hooks"].add_hook_to_module(new, old._hf_hook)
    return new


def _replace(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
        # The fused inference path of these two reads the weights instead of calling the layers.
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False


def _record(
    model: Any,
    format: str,
    nested: bool,
    threshold: float,
    compute_dtype: torch.dtype | None,
    storage: torch.dtype,
) -> None:
    """Tells transformers and PEFT what the model now is, so that they save and adapt it rightly."""
    if not hasattr(model, "save_pretrained") or not hasattr(model, "config"):
        return
    bits = 8 if format == "int8" else 4
    floats = [name for name, module in model.named_modules() if _is_linear(module)]
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": bits == 4,
        "load_in_8bit": bits == 8,
        "llm_int8_skip_modules": floats,
    }
    if bits == 8:
        config["llm_int8_threshold"] = threshold
    else:
        dtype = compute_dtype or _float_dtype(model) or torch.float32
        config["bnb_4bit_quant_type"] = format
        config["bnb_4bit_use_double_quant"] = nested
        config["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
        config["bnb_4bit_quant_storage"] = str(storage).removeprefix("torch.")
    model.config.quantization_config = config
    # Seeing this flag, both libraries import bitsandbytes.
    standing_in = sys.modules.get("fewbits.compat._finder")
    if standing_in is not None and standing_in.is_installed():
        setattr(model, f"is_loaded_in_{bits}bit", True)


def _forget(module: Any) -> None:
    """Removes transformers' marks of a quantized model."""
    own = vars(module)
    settings = getattr(own.get("config"), "__dict__", {})
    config = settings.get("quantization_config")
    method = getattr(config, "__dict__", config or {}).get("quant_method")
    if method in _METHODS:
        del settings["quantization_config"]
    if "quantization_config" not in settings:
        settings.pop("_pre_quantization_dtype", None)  # which transformers 4 could not save
    if own.get("quantization_method", _METHODS[0]) in _METHODS:
        if own.pop("hf_quantizer", None) is not None:
            own.pop("_weight_conversions", None)
        for name in _MARKS:
            own.pop(name, None)
