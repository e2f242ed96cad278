"""Differentiable operations on a weight's parts.

Tracers see the operators of `_operators.py`. An eager call goes straight to the kernel instead,
because the dispatcher would cost as much as all the rest.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DisableTorchFunctionSubclass, _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

from fewbits._arrays.torch_runner import is_observed
from fewbits._ops import codec, products
from fewbits._ops.plan_cache import MISSES
from fewbits._ops.products import Product
from fewbits._tensor import QuantizedTensor
from fewbits.torch import _fetching
from fewbits.torch._parts import Pair, WeightParts, locate

LINEAR = Product()

_version = operator.attrgetter("_version")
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
    weight: Pair,
    bias: Tensor | None = None,
    product: Product = LINEAR,
    offsets: Tensor | None = None,
) -> Tensor:
    """x @ W.T + bias, or whichever `product` says. Its gradient keeps only the weight's parts."""
    if not is_observed() and type(x) is Tensor:
        try:
            if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
                return _record(x, bias, (WeightParts(*weight), product, offsets, run))  # type: ignore[no-any-return]
            return run(x, weight, bias, product, offsets)  # type: ignore[no-any-return]
        except ValueError:
            if not x.is_meta:  # which is too rare to be asked first
                raise
    return _multiply_traced(x, WeightParts(*weight), bias, product, offsets)  # type: ignore[no-any-return]


def run(
    x: Tensor, weight: Pair, bias: Any, product: Product, offsets: Any, place: Any = None
) -> Any:
    """The product itself, unseen by autograd and by tracers. `place` is what `locate` gave."""
    found, _storages = place or locate(weight)
    q, key = found.q, None
    if not product.grouped:
        key = x.shape, x.dtype, bias is None, product
        try:
            y = q._plans[key](x, bias)
        except MISSES:
            y = None
        if y is not None:
            return y
    elif stack := _fetching.stack_at(found.addresses, weight[1]):
        q, offsets = stack.fetched(q, x, offsets)
    return products.compute(product.checked(q), x, q, bias, offsets, key=key, is_watched=True)


def _multiply_traced(
    x: Tensor, weight: WeightParts, bias: Tensor | None, product: Product, offsets: Tensor | None
) -> Any:
    if not is_dynamo_compiling() and _are_functorch_transforms_active():
        function: Any = _Transformable
        return function.apply(x, bias, (weight, product, offsets, _multiply_below))
    return torch.ops.fewbits.matmul(x, *operands(weight, bias, product, offsets))


def _multiply_below(x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any) -> Any:
    return torch.ops.fewbits.matmul_kernel(x, *operands(weight, bias, product, offsets))


def multiply_below_autograd(
    x: Tensor, weight: WeightParts, product: Product, offsets: Tensor | None = None
) -> Any:
    """For an x that requires no gradient."""
    return (_multiply_below if is_traced(x) else run)(x, weight, None, product, offsets)


def operands(weight: WeightParts, bias: Any, product: Product, offsets: Any) -> tuple[Any, ...]:
    """The arguments of the two matmul operators that follow x."""
    options = product.threshold, product.backward, product.exact
    rounding = product.activations, product.input_scale
    return list(weight.parts), weight.layout, bias, offsets, *options, *rounding


def differentiable(
    x: Tensor, weight: Any, bias: Any, product: Product, offsets: Any, run: Any = _multiply_below
) -> Any:
    """What `run` gives, connected to autograd if there is need."""
    tracks = is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False))
    if tracks or forward_ad._current_level >= 0:
        if _are_functorch_transforms_active():
            function: Any = _Transformable
            return function.apply(x, bias, (weight, product, offsets, run))
        return _record(x, bias, (weight, product, offsets, run))
    return run(x, weight, bias, product, offsets)


def bias_gradient(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32).to(dtype)


def _keep(context: Any, bias: Any, weight: Any, product: Product, offsets: Any, place: Any) -> None:
    """Not by save_for_backward: hooks that offload activations would copy the frozen weight too.

    Like nn.Linear's view of its weight, what is kept outlasts a new `.data` and notices an edit.
    """
    versions = None
    if type(weight) is WeightParts:
        if place is None or not place[1]:
            weight, place = WeightParts([p.detach() for p in weight.parts], weight.layout), None
        versions = versions_of(weight.parts)
    if offsets is not None and isinstance(offsets, Tensor):
        context.save_for_backward(offsets)
    context.kept = weight, place, versions, product, offsets, None if bias is None else bias.dtype


def versions_of(parts: Sequence[Tensor]) -> list[int]:
    with DisableTorchFunctionSubclass():
        try:
            return [*map(_version, parts)]
        except RuntimeError:  # tensors made in inference mode count no edits
            return [0 if part.is_inference() else part._version for part in parts]


def _again(x: Tensor, weight: Any, product: Product, offsets: Any) -> Tensor:
    if type(weight) is WeightParts and (offsets is None or isinstance(offsets, Tensor)):
        return multiply(x, weight, None, product, offsets)
    y: Tensor = differentiable(x, weight, None, product, offsets, _run_foreign)
    return y


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, bias: Any, rest: tuple[Any, ...]) -> Any:
        weight, product, offsets, compute = rest
        if compute is not run:
            _keep(context, bias, weight, product, offsets, None)
            return compute(x, weight, bias, product, offsets)
        place = locate(weight)
        _keep(context, bias, weight, product, offsets, place)
        return run(x, weight, bias, product, offsets, place)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, place, versions, product, offsets, bias_dtype = context.kept
        (gradient,), for_x, for_bias = gradients, None, None
        if product.grouped:
            (offsets,) = context.saved_tensors or (offsets,)
        if context.needs_input_grad[0]:
            if versions is not None and versions != versions_of(weight.parts):
                raise RuntimeError(
                    "a quantized weight that is needed for a gradient has been modified by an "
                    "inplace operation since the forward pass, such as load_state_dict"
                )
            if place is not None:
                weight = place[0].recall(weight, place[1])
            for_x = _again(gradient, weight, product.transposed(), offsets)
        if bias_dtype is not None and context.needs_input_grad[1]:
            for_bias = bias_gradient(gradient, bias_dtype)
        return for_x, for_bias, None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        weight, _, _, product, offsets, _ = context.kept
        of_x, of_bias, _ = tangents
        y = _again(of_x, weight, product, offsets)
        return y if of_bias is None else y + of_bias.to(y.dtype)


class _Transformable(Multiply):
    """The same function in the form that torch.func requires, which is slower to call."""

    @staticmethod
    def forward(x: Tensor, bias: Any, rest: tuple[Any, ...]) -> Any:  # type: ignore[override]
        weight, product, offsets, compute = rest
        return compute(x, weight, bias, product, offsets)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, bias, (weight, product, offsets, _) = inputs
        _keep(context, bias, weight, product, offsets, None)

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
_record: Any = super(torch.autograd.Function, Multiply).apply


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
    call = torch.ops.fewbits.decode if is_traced(weight.parts[1]) else decode
    values: Tensor = call(list(weight.parts), weight.layout, dtype)
    return values


def decode(parts: list[Tensor], layout: str, dtype: torch.dtype) -> Any:
    found, _storages = locate((parts, layout))
    return codec.dequantize(found.q, dtype=dtype)


def embedding(indices: Tensor, weight: Pair, dtype: torch.dtype) -> Tensor:
    call = torch.ops.fewbits.decode_rows if is_traced(indices) else decode_rows
    rows: Tensor = call(indices, list(weight[0]), weight[1], dtype)
    return rows


def decode_rows(indices: Tensor, parts: list[Tensor], layout: str, dtype: torch.dtype) -> Any:
    found, _storages = locate((parts, layout))
    return codec.embedding(indices, found.q, dtype=dtype)
