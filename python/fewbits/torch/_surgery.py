"""Replacing a model's layers with quantized ones, and those with floats again."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fewbits._files.models import INPUT_SCALE
from fewbits._selection import Recipe
from fewbits.torch import _checkpoint, _functions
from fewbits.torch._bitsandbytes.linear import Linear4bit, Linear8bitLt


def empty_linear(old: Any, recipe: Recipe) -> Any:
    """For an nn.Linear or a Conv1D: a layer with its bias, and a meta weight."""
    rows, cols = old.weight.shape[:: 1 if isinstance(old, nn.Linear) else -1]
    new: Any
    if recipe.format == "int8":
        new = Linear8bitLt(cols, rows, False, False, recipe.threshold, device="meta")
    else:
        dtype = getattr(torch, recipe.compute_dtype) if recipe.compute_dtype else None
        storage = getattr(torch, recipe.storage)
        new = Linear4bit(cols, rows, False, dtype, recipe.nested, recipe.format, storage, "meta")
        new.weight.blocksize = recipe.blocksize or new.weight.blocksize
    new.bias, new.source_cls = old.bias, type(old)
    return new


def values_of(layer: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """The layer's weight as floats, by default of the dtype that it was quantized from."""
    if layer.weight.is_floating_point() and layer.weight.shape == layer._shape():
        floats: torch.Tensor = layer.weight.to(dtype)
        return floats
    weight = layer._parts()
    return _functions.dequantize(weight, dtype or weight.dtype)


def decoded(old: Any, dtype: torch.dtype | None, as_source: bool = True) -> nn.Module:
    """A layer of floats. With `as_source`, a Conv1D if that is what `old` replaced."""
    values = values_of(old, dtype).detach()
    rows, cols = values.shape
    new: Any
    with torch.device("meta"):
        if isinstance(old, nn.Embedding):
            new = nn.Embedding(rows, cols, old.padding_idx)
        elif as_source and getattr(old, "source_cls", nn.Linear).__name__ == "Conv1D":
            new, values = old.source_cls(rows, cols), values.t().contiguous()
        else:
            new = nn.Linear(cols, rows)
    new.weight = nn.Parameter(values, requires_grad=old.weight.requires_grad)
    if not isinstance(old, nn.Embedding):
        new.bias = old.bias
    return take_over(new, old)


def take_over(new: nn.Module, old: nn.Module) -> nn.Module:
    """Gives a replacement the mode and hooks of the layer it replaces."""
    new.train(old.training)
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward", "_is_hf_")):
            vars(new)[name] = value
    if INPUT_SCALE in old._buffers:
        new.register_buffer(INPUT_SCALE, old._buffers[INPUT_SCALE])
    if hasattr(old, "_hf_hook"):
        sys.modules["accelerate.hooks"].add_hook_to_module(new, old._hf_hook)
    return new


def scale_inputs(layer: nn.Module, factors: torch.Tensor) -> None:
    """As some AWQ and ModelOpt checkpoints need. Codes cannot take the factors in."""
    layer.register_buffer(INPUT_SCALE, factors)
    layer.register_forward_pre_hook(_scaled)


def _scaled(layer: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    factors: torch.Tensor = layer._buffers[INPUT_SCALE]
    return (inputs[0] * factors).to(inputs[0].dtype)


def input_scale(layer: nn.Module) -> torch.Tensor | None:
    """The factors that `scale_inputs` gave the layer."""
    is_scaled = _scaled in layer._forward_pre_hooks.values()
    return layer._buffers[INPUT_SCALE] if is_scaled else None


def fold_input_scale(layer: Any) -> None:
    """Once the weight is floats again."""
    if (factors := input_scale(layer)) is not None:
        # A copy, as the layer that it replaced has the same table, and may come back.
        hooks = layer._forward_pre_hooks.items()
        layer._forward_pre_hooks = OrderedDict(pair for pair in hooks if pair[1] is not _scaled)
        del layer._buffers[INPUT_SCALE]
        layer.weight.data *= factors if isinstance(layer, nn.Linear) else factors[:, None]


def accept_codes(layer: Any) -> None:
    """Lets a layer of floats load a quantized weight, as the first release stored for some."""
    refuse_codes(layer)
    layer._register_load_state_dict_pre_hook(_decode_entries, with_module=True)


def refuse_codes(layer: Any) -> None:
    hooks = layer._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", 0) is _decode_entries]:
        del hooks[key]


def _decode_entries(layer: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    name = prefix + "weight"
    if name not in state:
        return
    weight, used = _checkpoint.read(state, name, None)
    if weight is not None:
        values = _functions.dequantize(weight, layer.weight.dtype)
        for key in used:
            state.pop(key, None)
        state[name] = values if isinstance(layer, nn.Linear) else values.t().contiguous()


def replace(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
        # The fused inference path of these two reads the weights instead of calling the layers.
        if isinstance(parent, nn.TransformerEncoderLayer):
            parent.activation_relu_or_gelu = 0
        elif isinstance(parent, nn.TransformerEncoder):
            parent.use_nested_tensor = False
