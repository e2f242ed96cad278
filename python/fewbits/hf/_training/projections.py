"""Quantized products with their adapters, forward and backward, all in the dtype of x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewbits.hf._inspection import Unserved, is_skippable, split_adapters
from fewbits.hf._training import adapters
from fewbits.hf._training.kernels import Kernels, ready
from fewbits.torch import _functions
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._weights import parts_of, product_of


class Linear:
    """One projection in one call. It is also the context of the plain product's function."""

    needs_input_grad = (True, False)

    def __init__(self, layer: Any) -> None:
        base, active = split_adapters(layer)
        weight = parts_of(base) if isinstance(base, QuantizedLinear) else None
        if weight is None:
            raise Unserved("a projection is not quantized")
        if active is None or len(active) > 1:
            raise Unserved("a projection has several adapters, or one that is not plain LoRA")
        adapter = active[0] if active else None
        modules = (layer, base, adapter.a, adapter.b, adapter.dropout) if adapter else (layer, base)
        if not is_skippable(*modules):
            raise Unserved("a module has a hook or a patched forward")
        self.bias = base.bias
        self.trains_bias = self.bias is not None and self.bias.requires_grad
        self.adapter = adapters.LowRank(adapter, *weight.shape)
        self._rest = weight, product_of(base), None, _functions.run

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _functions.Multiply.forward(self, x, self.bias, self._rest)
        return y

    def backward(self, gradient: Tensor) -> Any:
        return _functions.Multiply.backward(self, gradient)[0]


class Siblings:
    """Projections of one x."""

    def __init__(self, *layers: nn.Module) -> None:
        self.linears = [Linear(layer) for layer in layers]
        self.adapters = [each.adapter for each in self.linears]
        self.factors = [p for each in self.adapters if each.rank for p in (each.a, each.b)]
        self.parameters = self.factors + [each.bias for each in self.linears if each.trains_bias]

    def draw_masks(self, x: Tensor) -> list[Any]:
        """For each adapter's dropout, as PEFT would draw them. None where there is none."""
        return [
            torch.native_dropout(x, each.dropout, True)[1] if each.dropout else None
            for each in self.adapters
        ]

    def forward(self, kernels: Kernels, x: Tensor, masks: Sequence[Any]) -> list[Tensor]:
        results = [each.forward(x) for each in self.linears]
        adapters.forward(kernels, self.adapters, x, masks, results)
        return results

    def backward(
        self, kernels: Kernels, gradients: Sequence[Tensor], x: Tensor, masks: Sequence[Any]
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradient of x, and those of `parameters`."""
        pairs = list(zip(self.linears, gradients, strict=True))
        grad_xs = [each.backward(gradient) for each, gradient in pairs]
        masks = [mask if mask is None else ready(mask) for mask in masks]
        found = adapters.backward(kernels, self.adapters, ready(x), masks, gradients, grad_xs)
        for each, gradient in pairs:
            if each.trains_bias:
                found.append(_functions.bias_gradient(gradient, each.bias.dtype))
        return grad_xs[0], found
