"""Whole models: quantizing their linear layers, and decoding them again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from fewbits import _checks, _dtypes, _selection
from fewbits._formats.layout import FORMATS, FOUR_BIT, GGUF_FORMATS
from fewbits._ops import codec
from fewbits.torch import _holding, _marks, _migrations, _parts, _surgery
from fewbits.torch._bitsandbytes.linear import Device, Linear4bit
from fewbits.torch._bitsandbytes.state import store
from fewbits.torch._layers import ACTIVATIONS, QuantizedModule, checked_compute_dtype
from fewbits.torch._subclass import QuantizedWeight, wrap

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    bits: float | None = None,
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

    Left alone are LoRA adapters, and layers whose weight is tied to another. After an error the
    model is as it was.

    Args:
        model: Any module with such layers in it.
        format: Any of `fewbits.quantize`. "int8" is LLM.int8 unless it has a blocksize.
        blocksize: As in `fewbits.quantize`.
        bits: As in `fewbits.quantize`.
        nested: As in `fewbits.quantize`.
        symmetric: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`.
        threshold: For int8, the size from which an input counts as an outlier.
        compute_dtype: For nf4 and fp4, the 16-bit dtype that inputs are cast to.
        quant_storage: For nf4 and fp4, another dtype to hold the codes, as FSDP1 needs. The layers
            are then bitsandbytes' Linear4bit, whose `weight` is those codes.
        skip: Layers to keep as floats, as parts of their names, with the shell's wildcards:
            "down_proj", "layers.0". By default, the output head, and in a model of
            transformers or diffusers all that `fewbits quantize` keeps.
        device: Quantize each weight there, and leave the model there.

    Returns:
        `model` itself.

    Raises:
        ValueError: A pattern matches nothing, or a weight holds NaN or infinity, or has rows that
            the format cannot cut into its blocks.

    Examples:
        >>> import torch
        >>> model = fb.torch.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)))
        >>> type(model[0]).__name__
        'QuantizedLinear'
    """
    options = format, blocksize, nested, symmetric, bits
    recipe = _selection.checked_recipe("quantize_model", *options, (*FORMATS, *GGUF_FORMATS))
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_model: model must be an nn.Module, not {type(model).__name__}")
    if _selection.is_linear(model):
        raise ValueError(
            "quantize_model: a lone layer cannot be replaced; use nn.Sequential(layer)"
        )
    recipe = dataclasses.replace(
        recipe,
        method=_checks.choice("quantize_model: method", method, ("absmax", "search")),
        threshold=_checks.real("quantize_model: threshold", threshold, 0),
        compute_dtype=_name("compute_dtype", compute_dtype),
        storage=_name("quant_storage", quant_storage),
    )
    if not recipe.is_bitsandbytes and (compute_dtype or quant_storage != torch.uint8):
        raise ValueError(f"quantize_model: compute_dtype and quant_storage are not for {format}")
    checked_compute_dtype(compute_dtype)
    replacements: dict[nn.Module, Any] = {}
    chosen, passed_over = _chosen(model, skip, recipe)
    for layer, name in chosen.items():
        try:
            replacements[layer] = _quantized(layer, recipe, device)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"quantize_model: {name}: {error} (`skip` keeps a layer as it is)"
            ) from None
    recipe.announce_blocks(layer.in_features for layer in replacements.values())
    _surgery.replace(model, replacements)
    for layer in passed_over:
        _migrations.accept_codes(layer)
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
    chosen = _selection.choose_weights(model, linear, patterns, recipe, by_default=skip is None)
    layers = {modules[names[name]]: names[name] for name in chosen}
    unasked = {
        modules[names[name]]
        for name in linear
        if not any(_selection.matches(name, pattern) for pattern in patterns)
    }
    return layers, unasked - {*layers, getattr(model, "get_output_embeddings", lambda: None)()}


def _quantized(old: Any, recipe: _selection.Recipe, device: Device) -> nn.Module:
    values = old.weight.data if device is None else old.weight.data.to(device)
    values = values.dequantize() if isinstance(values, QuantizedWeight) else values
    values = values.t() if _surgery.is_conv1d(old) else values
    options = recipe.options(values.shape[1])
    if values.is_meta:
        dtype = _dtypes.resolve("the weight's dtype", values.dtype)
        weight = _parts.empty(recipe.layout(tuple(values.shape), dtype))
    else:
        weight = _parts.from_tensor(codec.quantize(values, recipe.format, **options))
    new = _surgery.twin_of(old)
    _holding.release(new)
    _migrations.refuse_codes(new)
    _surgery.install(new, "weight", wrap(weight, values.dtype), recipe.threshold)
    if recipe.format in FOUR_BIT and recipe.compute_dtype:
        new.compute_dtype = getattr(torch, recipe.compute_dtype)
    if recipe.format in FOUR_BIT and recipe.storage != "uint8":
        _expose_codes(new, recipe, values)
    return new  # type: ignore[no-any-return]


def _expose_codes(layer: Any, recipe: _selection.Recipe, values: torch.Tensor) -> None:
    (codes, *others), layout = layer.weight._parts()
    storage = getattr(torch, recipe.storage)
    _surgery.set_class(layer, Linear4bit)
    layer._parameters["weight"] = nn.Parameter(values, requires_grad=False)
    layer._configure(recipe.format, recipe.nested, storage)
    layer.weight.blocksize = recipe.blocksize or layer.weight.blocksize
    if not values.is_meta:
        layer._hold(_parts.WeightParts([store(codes, storage), *others], layout))


def quantize_parameter(
    module: nn.Module,
    name: str,
    format: str = "nf4",
    *,
    blocksize: int | None = None,
    nested: bool = False,
    method: str = "absmax",
) -> None:
    """Makes the parameter `name` of `module` a QuantizedWeight of 4 bits, whatever its shape.

    The module's state_dict then has the keys of a 4-bit weight.

    Args:
        module: Its owner.
        name: The attribute that holds it.
        format: As in `fewbits.quantize`.
        blocksize: As in `fewbits.quantize`.
        nested: As in `fewbits.quantize`.
        method: As in `fewbits.quantize`.

    Raises:
        TypeError: The attribute is not an nn.Parameter of floats.
        ValueError: It is quantized or parametrized already, or holds NaN or infinity.

    Examples:
        >>> import torch
        >>> layer = torch.nn.Conv1d(8, 8, 4)
        >>> fb.torch.quantize_parameter(layer, "weight")
        >>> "weight.absmax" in layer.state_dict()
        True
    """
    _checks.choice("quantize_parameter: format", format, FOUR_BIT)
    values = parameter_of(module, name).data
    q = codec.quantize(values, format, blocksize=blocksize, nested=nested, method=method)
    module._parameters[name] = QuantizedWeight(q)  # type: ignore[assignment]
    if not isinstance(module, QuantizedModule):
        _holding.extend(module)


def parameter_of(module: nn.Module, name: str) -> nn.Parameter:
    found = None if parametrize.is_parametrized(module, name) else getattr(module, name)
    if parametrize.is_parametrized(module, name) or isinstance(found, QuantizedWeight):
        raise ValueError(
            f"{name!r} of {type(module).__name__} is already parametrized or quantized"
        )
    if not isinstance(found, nn.Parameter):
        raise TypeError(f"{name!r} must be an nn.Parameter, not {type(found).__name__}")
    return found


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
    decode_weights(model, dtype)
    restore_classes(model)
    return model


def decode_weights(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Our layers are replaced by others of our classes, which hold floats."""
    wanted, decoded = dtype or _marks.float_dtype(model), _surgery.Decoded()
    twins = {m: _surgery.twin_of(m) for m in model.modules() if isinstance(m, QuantizedModule)}
    for twin in twins.values():
        _surgery.decode(twin, wanted, decoded)
    _surgery.replace(model, twins)
    for module in list(model.modules()):
        _surgery.decode(module, dtype, decoded)
    if dtype is not None:
        model.to(dtype)


def restore_classes(model: nn.Module) -> None:
    """After `decode_weights`."""
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            _surgery.restore_class(module)
        _migrations.refuse_codes(module)
        _marks.forget(module)
        vars(module).pop(ACTIVATIONS, None)
