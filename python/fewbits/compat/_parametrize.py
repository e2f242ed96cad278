"""`bitsandbytes.nn.parametrize`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fewbits.torch import QuantState
from fewbits.torch._bitsandbytes import parametrization
from fewbits.torch._models import parameter_of

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]

Bnb4bitParametrization = parametrization.Decoder


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Stores the parameter in 4 bits. Reading the attribute gives its decoded values."""
    values, options = parameter_of(module, param_name).data, {"nested": compress_statistics}
    codes, state = QuantState._quantize(values, quant_type, blocksize=blocksize, **options)
    parametrization.attach(module, param_name, codes, state)


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: torch.device
) -> None:
    """For a parameter that already holds codes, whose saved state is `qs_dict`."""
    codes = parameter_of(module, param_name).data.to(device)
    state = QuantState.from_dict(qs_dict, device)
    state._check(codes)
    parametrization.attach(module, param_name, codes, state)
