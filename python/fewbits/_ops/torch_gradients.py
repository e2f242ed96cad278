"""Keeps PyTorch's autograd connected through a product. The weight itself gets no gradient."""

from __future__ import annotations

from typing import Any

import torch

from fewbits._arrays import Array
from fewbits._ops import products
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Array, bias: Array, offsets: Array, product: Product, q: QuantizedTensor
    ) -> Array:
        context.product, context.q, context.offsets = product, q, offsets
        context.bias_dtype = getattr(bias, "dtype", None)
        if isinstance(offsets, torch.Tensor):
            context.save_for_backward(offsets)
        return products.multiply(product, x, q, bias, offsets, None, None)

    @staticmethod
    def backward(context: Any, *gradients: Array) -> tuple[Array, ...]:
        (gradient,) = gradients
        (offsets,) = context.saved_tensors or (context.offsets,)
        for_x = for_bias = None
        if context.needs_input_grad[0]:
            product = context.product.transposed()
            for_x = products.multiply(product, gradient, context.q, None, offsets, None, None)
        if context.needs_input_grad[1]:
            for_bias = gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
            for_bias = for_bias.to(context.bias_dtype)
        return for_x, for_bias, None, None, None


def multiply(
    product: Product,
    x: Array,
    q: QuantizedTensor,
    bias: Array | None,
    offsets: Array | None,
    out: Array | None,
    stream: object,
) -> Array:
    if out is not None or stream is not None or not isinstance(x, torch.Tensor):
        raise ValueError(
            f"{product.name}: an argument requires a gradient, which needs x to be a tensor and "
            "rules out `out` and `stream`. Detach it, or use torch.no_grad()"
        )
    return _Multiply.apply(x, bias, offsets, product, q)  # type: ignore[no-untyped-call]
