"""Differentiable operations on a packed weight.

Each is registered with PyTorch, for torch.compile and other tracers. An eager call goes straight
to the kernel instead, because the dispatcher would cost as much as all the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from fewbits._ops import codec, products
from fewbits.torch._packed import Packed, view

is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled

_WEIGHT = (
    "Tensor codes, Tensor scales, Tensor? nested_scales, Tensor? nested_table, "
    "Tensor? nested_offset, str format, SymInt[] shape, SymInt blocksize"
)
_PRODUCT = f"Tensor x, Tensor? bias, float threshold, bool backward, {_WEIGHT}"
_library: Any = torch.library.Library("fewbits", "FRAGMENT")  # type: ignore[no-untyped-call]


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind != "meta" and x.is_floating_point() and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def multiply(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    threshold: float = 0.0,
    backward: bool = False,
) -> Tensor:
    """x @ W.T + bias, or x @ W if `backward`. Its gradient keeps only the codes."""
    y: Tensor
    if is_traced(x):
        y = torch.ops.fewbits.multiply(x, bias, threshold, backward, *weight)
    elif (x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled():
        y = _record(x, bias, threshold, backward, weight, False)
    elif backward:
        y = products.matmul(x, view(weight))
    else:
        y = products.linear(x, view(weight), bias, threshold=threshold)
    return y  # type: ignore[no-any-return]


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    run = torch.ops.fewbits.dequantize if is_traced(weight.scales) else _dequantize
    values: Tensor = run(dtype, *weight)
    return values


def embedding(indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
    run = torch.ops.fewbits.embedding if is_traced(indices) else _embedding
    rows: Tensor = run(indices, dtype, *weight)
    return rows


def trainable_int8(x: Tensor, weight: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    """LLM.int8 with a weight of floats, whose gradients are those of the plain product."""
    y: Tensor = torch.ops.fewbits.trainable_int8(x, weight, bias, threshold)
    return y


def is_traced(x: Tensor) -> bool:
    return (
        is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or _len_torch_dispatch_stack() > 0
        or _get_tracing_state() is not None
        or _are_functorch_transforms_active()
    )


def _view(parts: Sequence[Any]) -> Any:
    *tensors, format, shape, blocksize = parts
    return view(Packed._make((*tensors, format, tuple(shape), blocksize)))


def _bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        bias: Tensor | None,
        threshold: float,
        backward: bool,
        weight: Packed,
        traced: bool,
    ) -> Any:
        # Not save_for_backward: hooks that offload activations would copy the frozen weight too.
        context.weight, context.transposed = weight, backward
        context.bias_dtype = None if bias is None else bias.dtype
        if traced:
            return torch.ops.fewbits.product(x, bias, threshold, backward, *weight)
        if backward:
            return products.matmul(x, view(weight))
        return products.linear(x, view(weight), bias, threshold=threshold)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), for_x, for_bias = gradients, None, None
        if context.needs_input_grad[0]:
            for_x = multiply(gradient, context.weight, None, 0.0, not context.transposed)
        if context.bias_dtype is not None and context.needs_input_grad[1]:
            for_bias = _bias_gradient(gradient, context.bias_dtype)
        return for_x, for_bias, None, None, None, None


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_record: Any = super(torch.autograd.Function, _Multiply).apply


def _multiply(x: Tensor, bias: Tensor | None, threshold: float, backward: bool, *parts: Any) -> Any:
    """The compiler dissolves this into `product`, which has no autograd wrapper to slow it down."""
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        apply: Any = _Multiply.apply
        return apply(x, bias, threshold, backward, Packed._make(parts), True)
    return torch.ops.fewbits.product(x, bias, threshold, backward, *parts)


def _product(x: Tensor, bias: Tensor | None, threshold: float, backward: bool, *parts: Any) -> Any:
    if backward:
        return products.matmul(x, _view(parts))
    return products.linear(x, _view(parts), bias, threshold=threshold)


def _product_shape(
    x: Tensor, bias: Tensor | None, threshold: float, backward: bool, *parts: Any
) -> Tensor:
    shape = Packed._make(parts).shape
    inputs, outputs = shape if backward else shape[::-1]
    if x.shape[-1] != inputs:
        raise ValueError(
            f"x has {x.shape[-1]} columns but the weight {tuple(shape)} needs {inputs}"
        )
    return x.new_empty((*x.shape[:-1], outputs))


def _dequantize(dtype: torch.dtype, *parts: Any) -> Any:
    return codec.dequantize(_view(parts), dtype=dtype)


def _dequantize_shape(dtype: torch.dtype, *parts: Any) -> Tensor:
    weight = Packed._make(parts)
    return weight.codes.new_empty(weight.shape, dtype=dtype)


def _embedding(indices: Tensor, dtype: torch.dtype, *parts: Any) -> Any:
    return codec.embedding(indices, _view(parts), dtype=dtype)


def _embedding_shape(indices: Tensor, dtype: torch.dtype, *parts: Any) -> Tensor:
    return indices.new_empty((*indices.shape, Packed._make(parts).shape[1]), dtype=dtype)


def _trainable_int8(x: Tensor, weight: Tensor, bias: Tensor | None, threshold: float) -> Any:
    q = codec.quantize(weight, "int8", check_finite=False)
    return products.linear(x, q, bias, threshold=threshold)


def _trainable_int8_shape(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _trainable_int8_keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _trainable_int8_backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = context.saved_tensors
    for_x = for_weight = for_bias = None
    if context.needs_input_grad[0]:
        for_x = gradient @ weight.to(gradient.dtype)
    if context.needs_input_grad[1]:
        rows, cols = weight.shape
        for_weight = (gradient.reshape(-1, rows).t() @ x.reshape(-1, cols)).to(weight.dtype)
    if context.needs_input_grad[2]:
        for_bias = _bias_gradient(gradient, context.bias_dtype)
    return for_x, for_weight, for_bias, None


def _register(
    name: str, arguments: str, run: Callable[..., Tensor], shape: Callable[..., Tensor]
) -> None:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", shape, lib=_library)


_library.define(f"multiply({_PRODUCT}) -> Tensor")
_library.impl("multiply", _multiply, "CompositeImplicitAutograd")
_register("product", _PRODUCT, _product, _product_shape)
_register("dequantize", f"ScalarType dtype, {_WEIGHT}", _dequantize, _dequantize_shape)
_register("embedding", f"Tensor indices, ScalarType dtype, {_WEIGHT}", _embedding, _embedding_shape)
_register(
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
