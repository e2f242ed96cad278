"""Sorting rows by expert and summing them again, as operators with one kernel for each gradient.

They stand in for the two functions of `fewbits.torch._mixing` while a layer is recorded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fewbits._arrays.torch_adapter import CODES
from fewbits._record import operations, relocatable
from fewbits.torch._kernels import Kernels, ready

_library: Any = torch.library.Library("fewbits", "FRAGMENT")  # type: ignore[no-untyped-call]


def _mixture(count: int, **arrays: Tensor) -> dict[str, Any]:
    rows, (tokens, top) = arrays["tokens_rows"], arrays["choices"].shape
    fields = {"dtype": CODES[rows.dtype], "weight_dtype": CODES[arrays.get("weights", rows).dtype]}
    fields |= {"tokens": tokens, "experts": count, "top": top, "cols": rows.shape[1]}
    return fields | {name: array.data_ptr() for name, array in arrays.items()}


def _dispatch(x: Tensor, choices: Tensor, count: int) -> tuple[Tensor, ...]:
    sizes = {"offsets": (count + 1,), "places": choices.shape, "sorted_experts": (choices.numel(),)}
    made = {"sorted_rows": x.new_empty(choices.numel(), x.shape[1])}
    made |= {name: x.new_empty(shape, dtype=torch.int32) for name, shape in sizes.items()}
    x, choices = ready(x), choices.contiguous()
    Kernels(x).launch("dispatch", **_mixture(count, tokens_rows=x, choices=choices, **made))
    return tuple(made.values())


def _given(rows: Tensor, choices: Tensor, places: Tensor, weights: Tensor) -> dict[str, Tensor]:
    arrays = {"sorted_rows": rows, "choices": choices, "places": places, "weights": weights}
    return {name: ready(array) for name, array in arrays.items()}


def _combine(rows: Tensor, choices: Tensor, places: Tensor, weights: Any, count: int) -> Tensor:
    out = rows.new_empty(len(choices), rows.shape[1])
    given = _given(
        rows, choices, places, rows.new_ones(choices.shape) if weights is None else weights
    )
    Kernels(rows).launch("combine", **_mixture(count, tokens_rows=out, **given))
    return out


def _spread(
    gradient: Tensor, rows: Tensor, choices: Tensor, places: Tensor, weights: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    of_rows, of_weights = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
    if rows.is_cpu:
        counts, order = (choices >= 0) & (choices < count), places.flatten().long()
        shares = gradient[:, None] * (weights * counts)[..., None]
        of_rows.index_copy_(0, order, shares.flatten(0, 1).to(rows.dtype))
        dots = (rows[places] * gradient[:, None]).sum(2, dtype=torch.float32)
        return of_rows, of_weights.copy_(dots * counts)
    given = _given(rows, choices, places, weights) | {"tokens_rows": ready(gradient)}
    made = {"grad_rows": of_rows.data_ptr(), "grad_weights": of_weights.data_ptr()}
    Kernels(rows).launch("combine_backward", mixture=_mixture(count, **given), **made)
    return of_rows, of_weights


def _operator(name: str, schema: str, run: Any) -> Any:
    _library.define(f"{name}{schema}")
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.fewbits, name)
    relocatable.DIRECT[operator.default] = run
    return operator


_PAIRS = "Tensor rows, Tensor choices, Tensor places, Tensor? weights, int count"
_sort_rows = _operator(
    "sort_rows",
    "(Tensor x, Tensor choices, int count) -> (Tensor, Tensor, Tensor, Tensor)",
    _dispatch,
)
_sum_rows = _operator("sum_rows", f"({_PAIRS}) -> Tensor", _combine)
_spread_rows = _operator("spread_rows", f"(Tensor gradient, {_PAIRS}) -> (Tensor, Tensor)", _spread)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, choices: Tensor, count: int) -> Any:
        results = _sort_rows(x, choices, count)
        context.save_for_backward(choices, results[2])
        context.count = count
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return _sum_rows(gradients[0], *context.saved_tensors, None, context.count), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Any:
        context.save_for_backward(*arguments[:4])
        context.count = arguments[4]
        return _sum_rows(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        of_rows, of_weights = _spread_rows(gradients[0], *context.saved_tensors, context.count)
        return of_rows, None, None, of_weights, None


def dispatch(_: Any, plain: Any, x: Tensor, choices: Tensor, count: int) -> Any:
    run = _Dispatch.apply if operations.mixture_serves(x, choices, count) else plain
    return run(x, choices, count)


def combine(_: Any, plain: Any, rows: Tensor, choices: Tensor, *rest: Any) -> Any:
    is_served = operations.mixture_serves(rows, choices, rest[2]) and rest[1].dtype in CODES
    return (_Combine.apply if is_served else plain)(rows, choices, *rest)
