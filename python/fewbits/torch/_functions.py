"""Differentiable operations on a weight's parts.

Tracers see the operators of `_operators.py`. An eager call goes straight to the kernel instead,
because the dispatcher would cost as much as all the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DisableTorchFunctionSubclass, _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils import _pytree

from fewbits._arrays.torch_runner import is_observed
from fewbits._ops import codec, products
from fewbits._ops.plan_cache import MISSES
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.torch._parts import WeightParts, locate

LINEAR = Product()

is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind != "meta" and x.is_floating_point() and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def is_traced(x: Tensor) -> bool:
    return is_observed() or type(x) is not Tensor or x.is_meta


def multiply(
    x: Tensor,
    weight: WeightParts,
    bias: Tensor | None = None,
    product: Product = LINEAR,
    offsets: Tensor | None = None,
) -> Tensor:
    """x @ W.T + bias, or whichever `product` says. Its gradient keeps only the weight's parts."""
    y: Tensor
    if is_observed() or type(x) is not Tensor or x.is_meta:
        y = _multiply_traced(x, weight, bias, product, offsets)
    elif (x.requires_grad or (bias is not None and bias.requires_grad)) and is_grad_enabled():
        y = _record(x, weight, bias, product, offsets, run)
    else:
        y = run(x, weight, bias, product, offsets)
    return y  # type: ignore[no-any-return]


def run(x: Tensor, weight: WeightParts, bias: Any, product: Product, offsets: Any) -> Any:
    """The product itself, unseen by autograd and by tracers."""
    q, _storages = locate(weight)
    key = None
    if not product.grouped:
        key = x.shape, x.dtype, bias is None, product
        try:
            y = q._plans[key](x, bias)
        except MISSES:
            y = None
        if y is not None:
            return y
    return products.compute(product.checked(q), x, q, bias, offsets, key=key, is_watched=True)


def _multiply_traced(
    x: Tensor, weight: WeightParts, bias: Tensor | None, product: Product, offsets: Tensor | None
) -> Any:
    if not is_compiling() and _are_functorch_transforms_active():
        function: Any = _Transformable
        return function.apply(x, weight, bias, product, offsets, _multiply_below)
    return torch.ops.fewbits.matmul(x, *operands(weight, bias, product, offsets))


def _multiply_below(x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any) -> Any:
    return torch.ops.fewbits.matmul_kernel(x, *operands(weight, bias, product, offsets))


def operands(weight: WeightParts, bias: Any, product: Product, offsets: Any) -> tuple[Any, ...]:
    """The arguments of the two matmul operators that follow x."""
    options = product.threshold, product.backward, product.exact
    return list(weight.parts), weight.layout, bias, offsets, *options


def differentiable(
    x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any, run: Any = _multiply_below
) -> Any:
    """What `run` gives, connected to autograd if there is need."""
    tracks = is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False))
    if tracks or forward_ad._current_level >= 0:
        function: Any = _Transformable if _are_functorch_transforms_active() else _Multiply
        return function.apply(x, weight, bias, product, offsets, run)
    return run(x, weight, bias, product, offsets)


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


def _keep(context: Any, weight: Any, bias: Any, product: Product, offsets: Any) -> None:
    """Not by save_for_backward: hooks that offload activations would copy the frozen weight too.

    Like nn.Linear's view of its weight, the aliases outlast a new `.data` and notice an edit.
    """
    versions = None
    if type(weight) is WeightParts:
        with DisableTorchFunctionSubclass():
            weight = WeightParts([part.detach() for part in weight.parts], weight.layout)
        versions = _versions(weight)
    is_tensor = isinstance(offsets, Tensor)
    if is_tensor:
        context.save_for_backward(offsets)
    bias_dtype = None if bias is None else bias.dtype
    context.kept = weight, versions, product, offsets, is_tensor, bias_dtype


def _versions(weight: WeightParts) -> list[int]:
    try:
        return [part._version for part in weight.parts]
    except RuntimeError:  # tensors made in inference mode count no edits
        return [0 if part.is_inference() else part._version for part in weight.parts]


def _again(x: Tensor, weight: Any, product: Product, offsets: Any) -> Tensor:
    if type(weight) is WeightParts and (offsets is None or isinstance(offsets, Tensor)):
        return multiply(x, weight, None, product, offsets)
    y: Tensor = differentiable(x, weight, None, product, offsets, _run_foreign)
    return y


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any, run: Any
    ) -> Any:
        _keep(context, weight, bias, product, offsets)
        return run(x, weight, bias, product, offsets)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, versions, product, offsets, is_saved, bias_dtype = context.kept
        (gradient,), for_x, for_bias = gradients, None, None
        if is_saved:
            (offsets,) = context.saved_tensors
        if context.needs_input_grad[0]:
            if versions is not None and versions != _versions(weight):
                raise RuntimeError(
                    "a quantized weight that is needed for a gradient has been modified by an "
                    "inplace operation since the forward pass, such as load_state_dict"
                )
            for_x = _again(gradient, weight, product.transposed(), offsets)
        if bias_dtype is not None and context.needs_input_grad[2]:
            for_bias = bias_gradient(gradient, bias_dtype)
        return for_x, None, for_bias, None, None, None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        weight, _, product, offsets, _, _ = context.kept
        of_x, _, of_bias = tangents[:3]
        y = _again(of_x, weight, product, offsets)
        return y if of_bias is None else y + of_bias.to(y.dtype)


class _Transformable(_Multiply):
    """The same function in the form that torch.func requires, which is slower to call."""

    @staticmethod
    def forward(x: Any, weight: Any, bias: Any, product: Any, offsets: Any, run: Any) -> Any:  # type: ignore[override]
        return run(x, weight, bias, product, offsets)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _keep(context, *inputs[1:5])

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        function: Any = _Transformable
        leaves, structure = _pytree.tree_flatten(arguments)
        pairs = list(zip(leaves, _pytree.tree_leaves(axes), strict=True))
        # One by one, since LLM.int8 finds its outliers over all the rows that it is given.
        results = []
        for index in range(info.batch_size):
            picked = [leaf if axis is None else leaf.select(axis, index) for leaf, axis in pairs]
            results.append(function.apply(*_pytree.tree_unflatten(picked, structure)))
        return torch.stack(results), 0


# Function.apply less its Python wrapper, which serves only torch.func and is slow.
_record: Any = super(torch.autograd.Function, _Multiply).apply


def _run_foreign(x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any) -> Any:
    """For a weight, bias or offsets that are not PyTorch's, and so cannot enter an operator."""
    if type(weight) is WeightParts:
        return run(x, weight, bias, product, offsets)
    return products.compute(product, x, weight, bias, offsets)


def take_over(
    product: Product, x: Any, q: QuantizedTensor, bias: Any, offsets: Any, out: Any, stream: object
) -> Any:
    """A product of the functional API that autograd or a tracer has to see."""
    if out is not None or stream is not None or not isinstance(x, Tensor):
        tracks = is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in (x, bias))
        if tracks or forward_ad._current_level >= 0:
            raise ValueError(
                f"{product.name}: an argument requires a gradient, which needs x to be a tensor "
                "and rules out `out` and `stream`. Detach it, or use torch.no_grad()"
            )
        return products.compute(product, x, q, bias, offsets, out, stream)
    if not isinstance(q._parts["codes"], Tensor):
        return differentiable(x, q, bias, product, offsets, _run_foreign)
    weight = WeightParts([q._parts[name] for name in q._layout.parts()], q._layout.to_text())
    has_tensors = isinstance(offsets, Tensor) if product.grouped else offsets is None
    if has_tensors and (bias is None or isinstance(bias, Tensor)):
        return multiply(x, weight, bias, product, offsets)
    return differentiable(x, weight, bias, product, offsets, _run_foreign)


def dequantize(weight: WeightParts, dtype: torch.dtype) -> Tensor:
    operator = torch.ops.fewbits.decode if is_traced(weight.parts[1]) else decode
    values: Tensor = operator(list(weight.parts), weight.layout, dtype)
    return values


def decode(parts: list[Tensor], layout: str, dtype: torch.dtype) -> Any:
    q, _storages = locate(WeightParts(parts, layout))
    return codec.dequantize(q, dtype=dtype)


def embedding(indices: Tensor, weight: WeightParts, dtype: torch.dtype) -> Tensor:
    operator = torch.ops.fewbits.decode_rows if is_traced(indices) else decode_rows
    rows: Tensor = operator(indices, list(weight.parts), weight.layout, dtype)
    return rows


def decode_rows(indices: Tensor, parts: list[Tensor], layout: str, dtype: torch.dtype) -> Any:
    q, _storages = locate(WeightParts(parts, layout))
    return codec.embedding(indices, q, dtype=dtype)
