"""Whole models: quantizing their linear layers, and decoding them again."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fewbits import _checks, _selection
from fewbits._formats.layout import FOUR_BIT, check_options
from fewbits._ops import codec
from fewbits.torch import _marks, _parametrize, _parts, _surgery, _weights
from fewbits.torch._bitsandbytes.linear import Device
from fewbits.torch._bitsandbytes.state import store
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._module import QuantizedModule

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    nested: bool = False,
    symmetric: bool = True,
    method: str = "absmax",
    threshold: float = 6.0,
    compute_dtype: torch.dtype | None = None,
    quant_storage: torch.dtype = torch.uint8,
    skip: Iterable[str] | None = None,
    device: Device = None,
) -> Model:
    """Replaces each nn.Linear and GPT-2 Conv1D of `model` with a quantized layer, in place.

    Left alone are LoRA adapters, and layers whose weight is tied to another or is read by the
    model's own code. After an error the model is as it was.

    Args:
        model: Any module with such layers in it.
        format: "nf4", "fp4" or "int8", which make bitsandbytes' classes. Or "int4", "mxfp4",
            "nvfp4", "fp8" or "int8" with a blocksize, which make QuantizedLinear.
        blocksize: As in `fewbits.quantize`.
        nested: As in `fewbits.quantize`.
        symmetric: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`.
        threshold: For int8, the size from which an input counts as an outlier.
        compute_dtype: For nf4 and fp4, the 16-bit dtype that inputs are cast to.
        quant_storage: For nf4 and fp4, the dtype that holds the codes.
        skip: Layers to keep as floats, as parts of their names, with the shell's wildcards:
            "down_proj", "layers.0". By default, the output head and the layers that a transformers
            model keeps in float32.
        device: Quantize each weight there, and leave the model there.

    Returns:
        `model` itself.

    Raises:
        ValueError: A pattern matches nothing, or a weight holds NaN or infinity.

    Examples:
        >>> import torch
        >>> model = fb.torch.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)))
        >>> type(model[0]).__name__
        'Linear4bit'
    """
    _checks.choice("quantize_model: format", format, _selection.MODEL_FORMATS)
    check_options("quantize_model", format, blocksize, nested, symmetric)
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model: model must be an nn.Module, not {type(model).__name__}")
    if _selection.is_linear(model):
        raise ValueError(
            "quantize_model: a lone layer cannot be replaced; use nn.Sequential(layer)"
        )
    dtypes = _name("compute_dtype", compute_dtype), _name("quant_storage", quant_storage)
    recipe = _selection.Recipe(format, nested, method, blocksize, threshold, *dtypes, symmetric)
    if not recipe.is_bitsandbytes and (compute_dtype or quant_storage != torch.uint8):
        raise ValueError(f"quantize_model: compute_dtype and quant_storage are not for {format}")
    replacements: dict[nn.Module, Any] = {}
    chosen, passed_over = _chosen(model, skip, recipe)
    for layer, name in chosen.items():
        try:
            replacements[layer] = _quantized(layer, recipe, device)
        except (TypeError, ValueError) as error:
            raise type(error)(f"quantize_model: {name}: {error}") from None
    recipe.announce_blocks(layer.in_features for layer in replacements.values())
    _surgery.replace(model, replacements)
    for layer in passed_over:
        _surgery.accept_codes(layer)
    if replacements:
        _marks.record(model, recipe)
    return model if device is None else model.to(device)


def _name(label: str, dtype: torch.dtype | None) -> Any:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"quantize_model: {label} must be a torch.dtype, not {dtype!r}")
    return dtype and str(dtype).removeprefix("torch.")


def _chosen(
    model: nn.Module, skip: Iterable[str] | None, recipe: _selection.Recipe
) -> tuple[dict[nn.Module, str], set[nn.Module]]:
    """The layers to quantize, each with a name, and those but the head that stay floats unasked."""
    modules = dict(model.named_modules(remove_duplicate=False))
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    names = {f"{path}.weight": path for path in modules}
    if (pattern := _selection.unmatched(patterns, names)) is not None:
        raise ValueError(f"quantize_model: skip has {pattern!r}, which names no module")
    linear = [name for name, path in names.items() if _selection.is_linear(modules[path])]
    chosen = _selection.choose_weights(
        model, linear, patterns, recipe, by_default=skip is None, body_only=False
    )
    layers = {modules[names[name]]: names[name] for name in chosen}
    unasked = {
        modules[names[name]]
        for name in linear
        if not any(_selection.matches(name, pattern) for pattern in patterns)
    }
    return layers, unasked - {*layers, getattr(model, "get_output_embeddings", lambda: None)()}


def _quantized(old: Any, recipe: _selection.Recipe, device: Device) -> nn.Module:
    values = old.weight.data if device is None else old.weight.data.to(device)
    values = values if isinstance(old, nn.Linear) else values.t()
    options = recipe.options(values.shape[1])
    new: Any
    if not recipe.is_bitsandbytes:
        new = QuantizedLinear(codec.quantize(values, recipe.format, **options), old.bias)
        new.source_cls = type(old)
        return _surgery.take_over(new, old)
    new = _surgery.empty_linear(old, recipe)
    if values.is_meta:
        new.weight.data = values
    else:
        q = codec.quantize(values, recipe.format, **options)
        (codes, *others), layout = _parts.from_tensor(q)
        if recipe.format in FOUR_BIT:
            codes = store(codes, new.quant_storage)
        _weights.hold(new, _parts.WeightParts([codes, *others], layout))
    return _surgery.take_over(new, old)


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turns every quantized layer and parameter of `model` back into floats, in place.

    Args:
        model: Any module.
        dtype: Cast the whole model to it. By default the weights get the dtype of the model's
            other parameters.

    Returns:
        `model` itself.

    Raises:
        ValueError: `model` is a lone layer, which cannot be replaced in place.

    Examples:
        >>> import torch
        >>> model = fb.torch.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)))
        >>> fb.torch.dequantize_model(model)[0].weight.dtype
        torch.float32
    """
    if isinstance(model, QuantizedModule):
        raise ValueError(
            "dequantize_model: a lone layer cannot be replaced; use nn.Sequential(layer)"
        )
    layers = [module for module in model.modules() if isinstance(module, QuantizedModule)]
    wanted = dtype or _marks.float_dtype(model)
    _surgery.replace(model, {layer: _surgery.decoded(layer, wanted) for layer in layers})
    if dtype is not None:
        model.to(dtype)
    for module in list(model.modules()):
        _parametrize.decode_all(module)
        _surgery.fold_input_scale(module)
        _surgery.refuse_codes(module)
        _marks.forget(module)
    return model
