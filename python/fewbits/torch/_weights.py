"""The live weight of any module, whichever way the module holds it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fewbits._formats.layout import Layout
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _holding, _parts
from fewbits.torch._bitsandbytes import parametrization
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._parts import WeightParts
from fewbits.torch._subclass import QuantizedWeight


def quantized_names(module: nn.Module) -> list[str]:
    """Of the module's own weights that are codes now."""
    if isinstance(module, Facade):
        return [] if module._scales() is None else ["weight"]
    return _holding.names_in(module) + parametrization.quantized_names(module)


def has_codes(module: nn.Module) -> bool:
    return bool(quantized_names(module))


def parts_of(module: nn.Module, name: str = "weight") -> WeightParts | None:
    """The live tensors, for `_functions`. None unless the module computes with just these codes."""
    weight: Any = module._parameters.get(name)
    if type(weight) is QuantizedWeight:
        is_plain = weight.pre_quant_scale is None and not (
            weight._is_transposed and name == "weight"
        )
        return weight._parts() if is_plain else None
    if isinstance(module, Facade) and name == "weight":
        return None if module._keeps_floats and module._scales() is None else module._parts()
    return None


def weight_of(module: nn.Module, name: str = "weight") -> QuantizedTensor | None:
    """The weight of a layer, or a quantized parameter such as a stack of experts, as it is now.

    It shares the module's memory and keeps it alive. A layer that would quantize at its first call
    does so now. None if the module does not compute with codes, as `parts_of` has it.
    """
    weight = parts_of(module, name)
    return None if weight is None else _parts.to_tensor(weight)


def product_of(layer: QuantizedLinear) -> Product:
    """What the layer's forward computes: with any threshold of LLM.int8, and its activations."""
    weight = parts_of(layer) if layer._threshold else None
    return layer._product(weight is not None and Layout.from_text(weight.layout).is_llm_int8)


def compute_dtype_of(layer: QuantizedLinear, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the layer multiplies an input of `dtype`, outside autocast."""
    return layer._compute_dtype(dtype)
