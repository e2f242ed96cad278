"""Giving a module a quantized weight, and floats again. All of it happens in place."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _selection
from fewbits.torch import _checkpoint, _holding, _weights
from fewbits.torch._bitsandbytes import parametrization
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._guard import Guard
from fewbits.torch._layers import QuantizedEmbedding, QuantizedLinear, QuantizedModule
from fewbits.torch._subclass import QuantizedWeight, as_parameter, wrap

_OF_FACADES = (
    *("_remembered", "_options", "_keeps_floats", "compute_type_is_set", "quant_storage"),
    *("quant_state", "index", "state", "dtype"),
)


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, whose weight has its inputs first."""
    return _selection.is_linear(module) and not isinstance(module, nn.Linear)


def install(module: Any, name: str, weight: QuantizedWeight, threshold: float = 0.0) -> None:
    """Makes `weight`, uncopied, a parameter. A linear layer or a plain embedding becomes ours.

    Args:
        weight: Of the parameter's shape. For a Conv1D it may have its outputs first instead.
        threshold: For a linear layer in LLM.int8.
    """
    own = vars(module)
    if name == "weight" and is_conv1d(module):
        weight = weight.t() if weight._is_transposed else weight  # type: ignore[assignment]
        weight = weight._holding(weight._parts())
        _checkpoint.require_shape(weight, (module.nf, module.nx))
        own["out_features"], own["in_features"] = weight.shape
    if name == "weight" and _selection.is_linear(module):
        own.update(source_cls=type(module), _guard=Guard())
        set_class(module, QuantizedLinear)
    elif name == "weight" and type(module) is nn.Embedding and module.max_norm is None:
        own.update(_guard=Guard())
        set_class(module, QuantizedEmbedding)
    elif not isinstance(module, QuantizedModule):
        _holding.extend(module)
    if threshold and weight._is_llm_int8 and isinstance(module, QuantizedLinear):
        own["_threshold"] = threshold
    module._parameters[name] = as_parameter(weight.requires_grad_(False))


def set_class(module: Any, kind: type[nn.Module]) -> None:
    """The hooks stay, and so does accelerate's, which calls the forward that it found."""
    before, module.__class__ = type(module).forward, kind
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is before:
            vars(module)[name] = kind.forward.__get__(module)


def make_native(module: Any, dtype: torch.dtype | None) -> None:
    """Wraps the raw codes of one of bitsandbytes' layers or parametrizations, if it has any."""
    for name in parametrization.quantized_names(module):
        value = parametrization.remove(module, name)
        if isinstance(value, QuantizedWeight):
            _holding.extend(module)
        module._parameters[name] = nn.Parameter(value, requires_grad=False)
    if not isinstance(module, Facade):
        return
    weight = module.weight
    if (module._scales() is None and weight.is_meta) or (
        parts := _weights.parts_of(module)
    ) is None:
        weight = nn.Parameter(weight.data, weight.requires_grad)
    else:
        weight = as_parameter(wrap(parts, vars(module).get("dtype") or dtype or parts.dtype))
    own, is_linear = vars(module), isinstance(module, QuantizedLinear)
    with module._guard:
        if is_linear:
            own["_threshold"] = module._threshold
        set_class(module, QuantizedLinear if is_linear else QuantizedEmbedding)
        for name in _OF_FACADES:
            own.pop(name, None)
        module._parameters["weight"] = weight


Decoded = dict[int, tuple[Tensor, nn.Parameter]]  # by the weight's id, so that ties stay


def decode(
    module: Any,
    dtype: torch.dtype | None,
    decoded: Decoded | None = None,
    names: Iterable[str] = (),
) -> None:
    """Its own quantized weights, or those in `names`, become floats. Its class stays ours."""
    decoded = {} if decoded is None else decoded
    if isinstance(module, Facade) and module._scales() is None:
        module._keeps_floats = True  # or it would quantize them first
    make_native(module, dtype)
    for name in names or _holding.names_in(module):
        weight = module._parameters[name]
        if not isinstance(weight, QuantizedWeight):
            raise ValueError("a sharded weight cannot be decoded in place: decode it, then shard")
        if weight.is_meta and "_hf_hook" in vars(module):
            raise ValueError("an offloaded weight cannot be decoded in place: load the model whole")
        if id(weight) not in decoded:
            values = weight.to(dtype or weight.dtype).dequantize()
            decoded[id(weight)] = weight, nn.Parameter(values, requires_grad=False)
        module._parameters[name] = decoded[id(weight)][1]
    if not _holding.names_in(module):
        _holding.release(module)


def restore_class(layer: Any) -> None:
    """Of one of our layers that holds floats."""
    kind = nn.Embedding if isinstance(layer, nn.Embedding) else layer.source_cls or nn.Linear
    if layer._is_conv1d():
        layer.nf, layer.nx = layer._shape()
        layer.weight = nn.Parameter(layer.weight.t().contiguous(), layer.weight.requires_grad)
        del layer.in_features, layer.out_features
    set_class(layer, kind)
    for name in ("_guard", "_threshold", "_input_scale", "compute_dtype", "source_cls"):
        vars(layer).pop(name, None)


def twin_of(module: Any) -> Any:
    """Another module with the same tensors and hooks, which can be changed by itself."""
    twin = object.__new__(type(module))
    own = vars(twin)
    for name, value in vars(module).items():
        is_table = isinstance(value, (dict, set))
        own[name] = copy.copy(value) if is_table else value
        if getattr(value, "__self__", None) is module:
            own[name] = value.__func__.__get__(twin)
    if "_guard" in own:
        own["_guard"] = Guard()
    elif _holding.names_in(module):
        _holding.extend(twin)
    if "_hf_hook" in own:
        own["forward"] = own.pop("_old_forward")
        sys.modules["accelerate.hooks"].add_hook_to_module(twin, own.pop("_hf_hook"))
    return twin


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
