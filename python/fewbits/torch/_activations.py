"""Setting the type that a model's quantized layers round their inputs to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fewbits import _devices
from fewbits._loader import backend_for
from fewbits._ops.activations import checked, require
from fewbits.torch import _holding, _mixing
from fewbits.torch._layers import ACTIVATIONS, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)


def set_activations(model: Model, activations: str | None) -> Model:
    """Makes the quantized linear layers and experts of `model` round their inputs to 8 bits.

    Their gradients are rounded too. The output head is left as it is. It holds for the model as it
    is in memory, and is no part of its state_dict. After an error the model is as it was.

    Args:
        model: Any module with quantized layers in it, or one such layer.
        activations: "int8" or "fp8", as in `fewbits.linear`. None stops the rounding.

    Returns:
        `model` itself.

    Raises:
        ValueError: `activations` is something else, or the model has no quantized layer.
        BackendError: A layer is on a device that has no kernel for that type.

    Examples:
        >>> import torch
        >>> model = fb.torch.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)))
        >>> fb.torch.set_activations(model, "int8")[0].activations
        'int8'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"set_activations: model must be an nn.Module, not {type(model).__name__}")
    return assign("set_activations", model, activations)


def assign(operation: str, model: Model, activations: str | None, is_asked: bool = True) -> Model:
    """Unless `is_asked`, it comes from a stored config, whose layers may all be floats by now."""
    if checked(operation, activations) is None:
        for module in model.modules():
            vars(module).pop(ACTIVATIONS, None)
        return model
    heads = {part for module in model.modules() for part in _head_of(module)}
    layers = [module for module in model.modules() if _multiplies(module) and module not in heads]
    if is_asked and not layers:
        raise ValueError(
            f"{operation}: activations is {activations!r}, but {type(model).__name__} has no "
            "quantized layer to round them for: quantize it first"
        )
    devices = {part.device for layer in layers for part in layer.parameters(recurse=False)}
    require_on(operation, activations, devices)
    for layer in layers:
        vars(layer)[ACTIVATIONS] = activations
    return model


def require_on(operation: str, activations: str | None, devices: Iterable[Any]) -> None:
    """`devices` may be those of a device_map. Any that computes nothing is passed over."""
    for device in {torch.device(each) for each in devices if activations and each != "disk"}:
        if device.type != "meta":
            require(operation, backend_for(_devices.resolve(operation, device)), activations)


def describe(model: nn.Module) -> list[str]:
    """A line for each type that is in use."""
    found = [vars(module).get(ACTIVATIONS) for module in model.modules()]
    return [
        f"{found.count(kind)} layers round their inputs to {kind}, unless those have few rows."
        for kind in sorted(set(filter(None, found)))
    ]


def _multiplies(module: nn.Module) -> bool:
    is_experts = _mixing.is_standard(module) and bool(_holding.names_in(module))
    return is_experts or isinstance(module, QuantizedLinear)


def _head_of(module: Any) -> Iterable[nn.Module]:
    try:
        head = module.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # some composite models ask a part that has none
        return ()
    return head.modules() if isinstance(head, nn.Module) else ()
