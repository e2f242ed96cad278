"""Operators of the backward pass, in terms of those that fuse."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import FLOATS
from fewbits._record.lengths import FreeSize

aten = torch.ops.aten

# GELU's approximation is x * sigmoid(x * (linear + cubic * x^2)).
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_STEEP = 2.0**60


def _is_nonzero(x: Tensor) -> Tensor:
    """As 0 or 1 in float32, since the interpreter has no comparison."""
    large = x * _STEEP
    return (large * large).clamp(max=1.0)


class _Clamp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, *bounds: Any) -> Tensor:
        context.save_for_backward(x)
        context.bounds = bounds
        return x.clamp(*bounds)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (x,) = context.saved_tensors
        is_inside = 1 - _is_nonzero(x.float() - x.clamp(*context.bounds).float())
        return (is_inside * gradients[0].float()).to(x.dtype), None, None


def clamp(input: Tensor, min: Any = None, max: Any = None, **rest: Any) -> Tensor:
    are_numbers = all(each is None or type(each) in (int, float) for each in (min, max))
    if rest or not (are_numbers and input.requires_grad and input.dtype in FLOATS):
        return torch.clamp(input, min, max, **rest)
    return _Clamp.apply(input, min, max)  # type: ignore[no-untyped-call,no-any-return]


def _in_float32(formula: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor | None]:
    def restated(_: FreeSize, gradient: Tensor, saved: Tensor) -> Tensor | None:
        if gradient.dtype.itemsize > 4:
            return None
        return formula(gradient.float(), saved.float()).to(gradient.dtype)

    return restated


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return ((1 - sigmoid) * x + 1) * sigmoid * gradient


def _gelu_backward(
    free: FreeSize, gradient: Tensor, x: Tensor, approximate: str = "none"
) -> Tensor | None:
    def formula(gradient: Tensor, x: Tensor) -> Tensor:
        square = x * x
        sigmoid = ((square * _GELU_CUBIC + _GELU_LINEAR) * x).sigmoid()
        slope = (square * (3 * _GELU_CUBIC) + _GELU_LINEAR) * x
        return ((1 - sigmoid) * slope + 1) * sigmoid * gradient

    return _in_float32(formula)(free, gradient, x) if approximate == "tanh" else None


def _slice_backward(
    free: FreeSize, gradient: Tensor, shape: list[int], axis: int, start: int, stop: int, step: int
) -> Tensor | None:
    if tuple(shape) == gradient.shape:
        return gradient.clone()
    if step != 1 or free.divides(shape[axis]):
        return None
    if not gradient.numel():
        return gradient.new_zeros(()).expand(shape)
    taken, zero = range(shape[axis])[start:stop], gradient.new_zeros(())
    before, after = list(shape), list(shape)
    before[axis], after[axis] = taken.start, shape[axis] - taken.stop
    pieces = zero.expand(before), gradient, zero.expand(after)
    return torch.cat([piece for piece in pieces if piece.numel()], axis)


def _cat(_: FreeSize, pieces: list[Tensor], axis: int = 0) -> Tensor | None:
    """Of transposes, as a convolution's gradients are. PyTorch would transpose each, and back."""
    are_transposed = all(x.ndim == 3 and x.stride(1) == 1 < x.stride(2) for x in pieces)
    return torch.cat([x.mT for x in pieces], 2).mT if are_transposed and axis in (1, -2) else None


RESTATED: dict[Any, Callable[..., Tensor | None]] = {
    aten.silu_backward.default: _in_float32(_silu_backward),
    aten.sigmoid_backward.default: _in_float32(lambda gradient, y: (1 - y) * y * gradient),
    aten.tanh_backward.default: _in_float32(lambda gradient, y: (1 - y * y) * gradient),
    aten.gelu_backward.default: _gelu_backward,
    aten.slice_backward.default: _slice_backward,
    aten.cat.default: _cat,
    aten.pow.Tensor_Scalar: lambda _, x, n: x.clone() if n == 1 and x.is_floating_point() else None,
}
