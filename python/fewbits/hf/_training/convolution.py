"""The short causal convolution before a recurrence, forward and backward, packed or not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from fewbits._calls import layers
from fewbits.hf._training.formulas import gradients
from fewbits.torch._functions import autocast_dtype
from fewbits.torch._kernels import Kernels, address_of, has_kernels, in_vectors, strided

_FUNCTIONS = {None: "identity", "silu": "silu", "swish": "silu"}


def convolve(
    starts: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor | None:
    """After `starts` come transformers' arguments. None if its own convolution serves as well."""
    dtype = autocast_dtype(x) or weight.dtype
    is_usual = activation in _FUNCTIONS and dilation == 1 and x.ndim == 3 and weight.ndim == 2
    fits = is_usual and len(weight) == x.shape[1] and weight.shape[1] <= layers.MOST_TAPS
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    is_native = fits and has_kernels(x, weight, bias) and (x.is_cpu or not len(weight) % 8)
    if not is_native and starts is None:
        return None
    given = [each if each is None else each.to(dtype) for each in (x, weight, bias)]
    if not is_native:
        return _by_shifts(given, activation, starts, dilation).to(x.dtype)
    out: Tensor = _Convolution.apply(*given, activation, starts)  # type: ignore[no-untyped-call]
    return out.to(x.dtype)


def _by_shifts(inputs: Sequence[Any], activation: Any, starts: Any, dilation: int = 1) -> Tensor:
    x, weight, *bias = (each for each in inputs if each is not None)
    tokens, out = x.shape[2], bias[0].float()[:, None] if bias else x.new_zeros(())
    numbers = None if starts is None else starts.cumsum(1)[:, None]
    for age, tap in enumerate(weight.float().unbind(1)[::-1]):
        earlier = functional.pad(x, (age * dilation, 0))[..., :tokens]
        if numbers is not None:
            is_own = functional.pad(numbers, (age * dilation, 0))[..., :tokens] == numbers
            earlier = earlier * is_own
        out = out + tap[:, None] * earlier
    result: Tensor = out if activation is None else ACT2FN[activation](out)
    return result.to(x.dtype)


def _channels_last(x: Tensor) -> Tensor:
    return in_vectors(x, 1) if x.stride(1) == 1 else x.mT.contiguous().mT


def _fields(x: Tensor, weight: Tensor, bias: Any, activation: Any, out: Tensor) -> dict[str, Any]:
    fields: dict[str, Any] = dict(zip(("batch", "channels", "tokens"), x.shape, strict=True))
    fields |= {"taps": weight.shape[1], "function": layers.FUNCTIONS.index(_FUNCTIONS[activation])}
    arrays = {"x": x, "weight": weight, "bias": bias, "out": out}
    return fields | {name: strided(array) for name, array in arrays.items()}


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Any, activation: Any, starts: Any
    ) -> Tensor:
        context.activation = activation
        context.save_for_backward(x, weight, bias, starts)
        x, (_, channels, tokens) = _channels_last(x), x.shape
        out = x.new_empty_strided(x.shape, (tokens * channels, 1, channels))
        Kernels(x).launch(
            "short_convolve",
            convolution=_fields(x, weight, bias, activation, out),
            starts=address_of(starts),
        )
        return out

    @staticmethod
    def backward(context: Any, *grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, starts), activation = context.saved_tensors, context.activation
        if torch.is_grad_enabled():
            inputs = [each.view_as(each) for each in (x, weight, bias) if each is not None]
            out = _by_shifts(inputs, activation, starts)
            return *[*gradients(out, inputs, grad_out[0], True), None][:3], None, None
        x, gradient = _channels_last(x), _channels_last(grad_out[0])
        grad_x, shares = x.new_empty(x.mT.shape).mT, None
        if any(context.needs_input_grad[1:3]):
            shares = x.new_empty(len(x), weight.shape[1] + 1, len(weight), dtype=torch.float32)
        starts = starts if starts is None else starts.contiguous()
        Kernels(x).launch(
            "short_convolve_backward",
            convolution=_fields(x, weight, bias, activation, gradient),
            starts=address_of(starts),
            grad_x=strided(grad_x),
            grad_weight=address_of(shares),
        )
        if shares is None:
            return grad_x, None, None, None, None
        sums = shares.sum(0)
        return grad_x, sums[:-1].T, None if bias is None else sums[-1], None, None
