"""The operations that need not decode all of a QuantizedWeight. Each gives None to have it so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._arrays.torch_adapter import CODES
from fewbits._formats.layout import Layout
from fewbits._ops.products import Product
from fewbits.torch import _fetching, _functions
from fewbits.torch._parts import WeightParts
from fewbits.torch._read_only import ReadOnly, View, aten
from fewbits.torch._subclass import (
    LAYERS,
    SHORTCUTS,
    QuantizedWeight,
    decoded_dtype,
    finish,
    pair_of,
    rows_of,
    swapped,
)


def _transpose(weight: QuantizedWeight, first: int = 0, second: int = 1) -> Tensor | None:
    count = weight.ndim
    if count < 2 or {first % count, second % count} != {count - 2, count - 1}:
        return None
    parts = {name: getattr(weight, name) for name in weight._names}
    facts = *weight._described()[:-1], not weight._is_transposed
    shape, strides = swapped(weight.shape), swapped(weight.stride())
    return weight._make(parts, facts, shape, weight.dtype, strides)


def _permute(weight: QuantizedWeight, axes: Sequence[int]) -> Tensor | None:
    is_swap = weight.ndim > 1 and tuple(axes) == swapped(range(weight.ndim))
    return _transpose(weight, -2, -1) if is_swap else None


def _view(weight: QuantizedWeight, shape: Any, strides: Any = None, offset: Any = 0) -> Any:
    is_same = tuple(shape) == weight.shape and not offset
    return (
        weight._alias()
        if is_same and tuple(strides or weight.stride()) == weight.stride()
        else None
    )


def _fits(x: Tensor, weight: Any) -> bool:
    if not isinstance(weight, QuantizedWeight) or isinstance(x, ReadOnly):
        return False
    is_alike = x.ndim == weight.ndim > 1 and x.dtype == weight.dtype in CODES
    return is_alike and (*x.shape[:-2], x.shape[-1]) == weight.shape[:-1]


def _mm(x: Tensor, weight: Any) -> Tensor | None:
    if not _fits(x, weight) or x.ndim != 2:
        return None
    factors, is_linear = weight.pre_quant_scale, weight._is_transposed
    x = x.detach()  # autograd has seen the whole operation
    if factors is not None and is_linear:
        x = (x * factors).to(x.dtype)
    # Whoever reads LLM.int8 as floats does not expect x to be quantized.
    product = Product(not is_linear, exact=weight._is_llm_int8)
    y: Tensor = _functions.multiply_below_autograd(x, weight._parts(), product)
    return y if factors is None or is_linear else finish(weight, y)


def _bmm(x: Tensor, weight: Any) -> Tensor | None:
    """Each expert meets the same number of rows, as Llama 4 has it."""
    if not _fits(x, weight) or x.ndim != 3 or weight.pre_quant_scale is not None:
        return None
    if not (x.numel() and weight.numel()):
        return None
    # Counted by tensors, so that a record serves any number of rows.
    counts = x.new_ones((len(x) + 1, x.shape[1]), dtype=torch.int32).sum(1)
    offsets = (counts.cumsum(0) - counts).int()
    product = Product(not weight._is_transposed, True, exact=weight._is_llm_int8)
    rows = x.detach().reshape(-1, x.shape[2])
    y: Tensor = _functions.multiply_below_autograd(rows, weight._parts(), product, offsets)
    return y.view(len(x), -1, y.shape[1])


def _addmm(bias: Tensor, x: Tensor, weight: Any, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
    y = _mm(x, weight) if beta == alpha == 1 else None
    return None if y is None else y + bias


def _embedding(weight: Any, indices: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(weight, QuantizedWeight) or weight._is_transposed or weight.ndim != 2:
        return None
    return rows_of(weight, indices)


def _entries(weight: QuantizedWeight, indices: Tensor) -> Tensor | None:
    """Of the first axis: tokens of a table, or experts of a stack."""
    layout = Layout.from_text(weight._layout)
    if weight.ndim == 2 or not weight.numel():
        return _embedding(weight, indices)
    spec = layout.spec
    if spec.is_trellis:
        spec = spec.variant(sections=spec.sections * len(weight))
    elif spec.permuted or layout.matrix_rows % spec.block_rows:
        return None
    if weight.ndim != 3:
        return None
    matrix = Layout(spec, (layout.rows, layout.cols), layout.dtype)
    pairs = zip(weight._parts().parts, matrix.parts().values(), strict=True)
    table = WeightParts([part.view(shape) for part, (shape, _) in pairs], matrix.to_text())
    rows = torch.arange(layout.matrix_rows, device=indices.device)
    rows = indices[..., None] * layout.matrix_rows + rows
    values = finish(weight, _functions.embedding(rows, table, decoded_dtype(weight)))
    return values.mT.contiguous() if weight._is_transposed else values


def _index(weight: Any, indices: Sequence[Tensor | None]) -> Tensor | None:
    picks = indices[0]
    if len(indices) != 1 or picks is None or picks.dtype not in (torch.int32, torch.int64):
        return None
    picks = picks.to(weight.device)
    return _entries(weight, picks + len(weight) * (picks < 0))


def _index_select(weight: Any, axis: int, indices: Tensor) -> Tensor | None:
    return _entries(weight, indices) if axis == 0 and indices.ndim == 1 else None


def _slice(
    weight: QuantizedWeight, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Tensor | None:
    if axis != 0 or step != 1 or not weight.is_contiguous():
        return None
    picked = range(len(weight))[start:stop]
    if len(picked) == len(weight):
        return weight._alias()
    if not math.prod(weight.shape[1:]) * len(picked):
        return None
    values = _entries(weight, torch.arange(picked.start, picked.stop, device=weight.device))
    return None if values is None else View.of(values)


def _select(weight: QuantizedWeight, axis: int, index: int) -> Tensor | None:
    if axis != 0 or not -len(weight) <= index < len(weight) or not weight.is_contiguous():
        return None
    values = _entries(weight, torch.full((), index % len(weight), device=weight.device))
    return None if values is None else View.of(values)


def _copy(weight: Any, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """A weight that is stored alike is copied part by part, as load_state_dict has it."""
    if not (isinstance(weight, QuantizedWeight) and isinstance(source, QuantizedWeight)):
        return None
    if not weight._is_like(source):
        return None
    for name in weight._names:
        part = getattr(weight, name).copy_(getattr(source, name), non_blocking)
        torch.autograd.graph.increment_version(part)  # which the dispatcher has left out here
    _fetching.refresh(weight._parts())
    return weight


def _linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor | None:
    if type(x) is not Tensor or x.dtype != weight.dtype or x.dtype not in CODES:
        return None
    if weight.pre_quant_scale is not None or _functions.is_any_autocast_enabled():
        return None
    return _functions.multiply(x, pair_of(weight), bias, Product(exact=weight._is_llm_int8))


def _look_up(indices: Tensor, weight: QuantizedWeight, *rest: Any, **named: Any) -> Tensor | None:
    return None if rest[1:] or named.get("max_norm") is not None else rows_of(weight, indices)


_OPERATORS: dict[Any, Any] = {
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.view.default: _view,
    aten.expand.default: lambda weight, shape, implicit=False: _view(weight, shape),
    aten.as_strided.default: _view,
    aten.mm.default: _mm,
    aten.bmm.default: _bmm,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.copy_.default: _copy,
}


def install() -> None:
    LAYERS.update({nn.functional.linear: _linear, nn.functional.embedding: _look_up})
    SHORTCUTS.update(_OPERATORS)
