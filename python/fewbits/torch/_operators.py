"""The operators that torch.compile and torch.export see. Exported programs store their schemas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits._formats.layout import Layout
from fewbits._ops import codec, products
from fewbits._ops.products import Product
from fewbits.torch import _functions
from fewbits.torch._parts import WeightParts

_WEIGHT = "Tensor[] parts, str layout"
# With offsets it is the grouped product, and if `backward` it is x @ W.
_PRODUCT = (
    f"Tensor x, {_WEIGHT}, Tensor? bias, Tensor? offsets, float threshold, bool backward, "
    "bool exact, str? activations=None, float input_scale=0.0"
)
_library: Any = torch.library.Library("fewbits", "FRAGMENT")  # type: ignore[no-untyped-call]


def _kernel(
    name: str, arguments: str, run: Callable[..., Tensor], shape: Callable[..., Tensor]
) -> None:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", shape, lib=_library)


def composite(name: str, arguments: str, run: Callable[..., Tensor]) -> None:
    """The compiler dissolves it into kernels, which have no autograd wrapper to slow them down."""
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, run, "CompositeImplicitAutograd")


def _arguments(
    x: Tensor,
    parts: list[Tensor],
    layout: str,
    bias: Tensor | None,
    offsets: Tensor | None,
    threshold: float,
    backward: bool,
    exact: bool,
    *rounding: Any,
) -> tuple[Tensor, WeightParts, Tensor | None, Product, Tensor | None]:
    product = Product(backward, offsets is not None, threshold, exact, *rounding)
    return x, WeightParts(parts, layout), bias, product, offsets


def matmul(*operands: Any) -> Any:
    return _functions.differentiable(*_arguments(*operands))


def _matmul_kernel(*operands: Any) -> Any:
    # A decomposed program has only this operator, and may be differentiated all the same.
    return _functions.differentiable(*_arguments(*operands), _functions.run)


def _matmul_shape(*operands: Any) -> Tensor:
    x, weight, _, product, _ = _arguments(*operands)
    inputs, outputs = weight.shape[-2:][:: 1 if product.backward else -1]
    if x.shape[-1] != inputs:
        raise ValueError(
            f"x has {x.shape[-1]} columns but the weight {weight.shape} needs {inputs}"
        )
    return x.new_empty((*x.shape[:-1], outputs))


def _decode_shape(parts: list[Tensor], layout: str, dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(Layout.from_text(layout).shape, dtype=dtype)


def _rows_shape(indices: Tensor, parts: list[Tensor], layout: str, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, Layout.from_text(layout).cols), dtype=dtype)


composite("matmul", _PRODUCT, matmul)
_kernel("matmul_kernel", _PRODUCT, _matmul_kernel, _matmul_shape)
_kernel("decode", f"{_WEIGHT}, ScalarType dtype", _functions.decode, _decode_shape)
_kernel(
    "decode_rows",
    f"Tensor indices, {_WEIGHT}, ScalarType dtype",
    _functions.decode_rows,
    _rows_shape,
)


# LLM.int8 with a weight of floats, whose gradients are those of the plain product.


def trainable_int8(x: Tensor, weight: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError(
            "int8 with trainable weights has no forward-mode derivative; use has_fp16_weights=False"
        )
    y: Tensor = torch.ops.fewbits.trainable_int8(x, weight, bias, threshold)
    return y


def _trainable_int8(x: Tensor, weight: Tensor, bias: Tensor | None, threshold: float) -> Any:
    q = codec.quantize(weight, "int8", check_finite=False)
    return products.compute(Product(threshold=threshold).checked(q), x, q, bias, None)


def _trainable_int8_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _trainable_int8_keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    # A view, as nn.Linear keeps, so that giving the weight new `.data` leaves this one alone.
    ctx.save_for_backward(x if weight.requires_grad else None, weight.view_as(weight))


def _trainable_int8_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = context.saved_tensors
    for_x = for_weight = for_bias = None
    if context.needs_input_grad[0]:
        for_x = gradient @ weight.to(gradient.dtype)
    if context.needs_input_grad[1]:
        rows, cols = weight.shape
        for_weight = (gradient.reshape(-1, rows).t() @ x.reshape(-1, cols)).to(weight.dtype)
    if context.needs_input_grad[2]:
        for_bias = _functions.bias_gradient(gradient, context.bias_dtype)
    return for_x, for_weight, for_bias, None


_kernel(
    "trainable_int8",
    "Tensor x, Tensor weight, Tensor? bias, float threshold",
    _trainable_int8,
    _trainable_int8_shape,
)
torch.library.register_autograd(
    "fewbits::trainable_int8",
    _trainable_int8_backward,
    setup_context=_trainable_int8_keep,
    lib=_library,
)
