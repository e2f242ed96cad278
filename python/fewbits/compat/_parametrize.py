"""`bitsandbytes.nn.parametrize`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fewbits.torch import QuantState, _parametrize, quantize_parameter

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]

Bnb4bitParametrization = _parametrize.Decoder


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """fewbits.torch.quantize_parameter."""
    quantize_parameter(
        module, param_name, quant_type, blocksize=blocksize, nested=compress_statistics
    )


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: torch.device
) -> None:
    """For a parameter that already holds codes, whose saved state is `qs_dict`."""
    codes = _parametrize.parameter_of(module, param_name).data.to(device)
    state = QuantState.from_dict(qs_dict, device)
    state._check(codes)
    _parametrize.attach(module, param_name, codes, state)
