"""Merging LoRA adapters into quantized weights."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from fewbits.torch._models import dequantize_model
from fewbits.torch._module import QuantizedModule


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
