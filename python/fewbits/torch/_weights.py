"""The live weight of any of our modules as a QuantizedTensor, and modules made from one.

This is how the rest of the package deals with layers, whichever way they hold their parts.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fewbits._tensor import QuantizedTensor
from fewbits.torch import _parametrize, _parts
from fewbits.torch._bitsandbytes.linear import Linear4bit, Linear8bitLt
from fewbits.torch._bitsandbytes.state import is_4bit
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._module import QuantizedModule
from fewbits.torch._parts import WeightParts


def has_codes(module: nn.Module) -> bool:
    if isinstance(module, QuantizedModule):
        return module._scales() is not None
    return bool(_parametrize.quantized_names(module))


def parts_of(module: nn.Module, name: str = "weight") -> WeightParts | None:
    """The live tensors, for `_functions`. None unless the module computes with just these codes."""
    if isinstance(module, QuantizedModule):
        keeps_floats = module._keeps_floats and module._scales() is None
        return None if name != "weight" or keeps_floats else module._parts()
    return _parametrize.parts_of(module, name)


def weight_of(module: nn.Module, name: str = "weight") -> QuantizedTensor | None:
    """The weight of a layer, or a quantized parameter such as a stack of experts, as it is now.

    It shares the module's memory and keeps it alive. A layer that would quantize at its first call
    does so now. None if the module does not compute with codes, as `parts_of` has it.
    """
    weight = parts_of(module, name)
    return None if weight is None else _parts.to_tensor(weight)


def set_weight(module: nn.Module, q: QuantizedTensor, name: str = "weight") -> None:
    """Puts `q`, uncopied, in one of our layers, or in place of a parameter of any other module.

    Reading such a parameter then gives decoded values, in the dtype that it had.
    """
    hold(module, _parts.from_tensor(q), name)


def hold(module: nn.Module, weight: WeightParts, name: str = "weight") -> None:
    """`set_weight` for loose parts, whose codes keep the dtype that they pose as."""
    if isinstance(module, QuantizedModule) and name == "weight":
        module._hold(weight)
    else:
        _parametrize.hold(module, name, weight)


def threshold_of(layer: QuantizedLinear) -> float:
    """The size from which an input of LLM.int8 is an outlier. 0 for none, and for other formats."""
    return layer._threshold


def compute_dtype_of(layer: QuantizedLinear, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the layer multiplies an input of `dtype`, outside autocast."""
    return layer._compute_dtype(dtype) if isinstance(layer, Linear4bit) else dtype


def linear_for(
    q: QuantizedTensor,
    bias: nn.Parameter | None = None,
    *,
    threshold: float = 6.0,
    compute_dtype: torch.dtype | None = None,
) -> QuantizedLinear:
    """One of bitsandbytes' classes if it can hold `q`, since other libraries know those."""
    rows, cols = q.shape
    layer: Any
    if q._layout.is_llm_int8:
        layer = Linear8bitLt(cols, rows, False, False, threshold, device="meta")
    elif is_4bit(q._layout):
        layer = Linear4bit(cols, rows, False, compute_dtype, device="meta")
    else:
        return QuantizedLinear(q, bias)
    set_weight(layer, q)
    layer.bias = bias
    made: QuantizedLinear = layer
    return made
