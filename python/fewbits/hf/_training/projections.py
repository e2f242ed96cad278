"""Quantized products with their LoRA adapters, forward and backward, all in the dtype of x.

PEFT's own forward copies x to float32, and makes three more passes over the result. Here an adapter
is added by the matmul that computes it. Short steps wait for the host, so calls are shared too: the
adapters of half a layer are cast as one flat tensor, and siblings' A matrices act as one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from fewbits._ops.products import Product
from fewbits.hf._inspection import Unserved, is_skippable, split_adapters
from fewbits.torch import _functions
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._weights import parts_of, threshold_of

_flatten: Any = _flatten_dense_tensors
_unflatten: Any = _unflatten_dense_tensors
_drop_backward = torch.ops.aten.native_dropout_backward.default


class Linear:
    """One projection in one call. It is also the context of the plain product's function."""

    needs_input_grad = (True, False)
    rank, scale, dropout = 0, 0.0, 0.0
    a: Tensor
    b: Tensor
    column: int  # where its part of its siblings' narrow matrix starts
    b_at: int  # and its B in the flat tensor
    of_bias: Tensor

    def __init__(self, layer: Any) -> None:
        base, adapters = split_adapters(layer)
        weight = parts_of(base) if isinstance(base, QuantizedLinear) else None
        if weight is None:
            raise Unserved("a projection is not quantized")
        if adapters is None or len(adapters) > 1:
            raise Unserved("a projection has several adapters, or one that is not plain LoRA")
        self.outputs, self.inputs, self.bias = base.out_features, base.in_features, base.bias
        self._rest = weight, Product(False, False, threshold_of(base)), None, _functions.run
        modules = [layer, base]
        for adapter in adapters:
            (self.a, self.b), self.scale, dropout = adapter.weights, adapter.scale, adapter.dropout
            self.rank = self.a.shape[0]
            if not type(self.a) is type(self.b) is nn.Parameter:
                raise Unserved("an adapter is sharded")
            if (self.a.shape[1], *self.b.shape) != (self.inputs, self.outputs, self.rank):
                raise Unserved("an adapter does not fit its layer")
            if type(dropout) is nn.Dropout and dropout.p < 1:
                self.dropout = dropout.p if dropout.training else 0.0
            elif type(dropout) is not nn.Identity:
                raise Unserved("an adapter has a dropout of its own kind")
            modules += (adapter.a, adapter.b, dropout)
        if not all(map(is_skippable, modules)):
            raise Unserved("a module has a hook or a patched forward")

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _functions.Multiply.forward(self, x, self.bias, self._rest)
        return y

    def backward(self, gradient: Tensor) -> Any:
        return _functions.Multiply.backward(self, gradient)[0]


class Siblings:
    """Projections of one x. Their A matrices lie one after another in `flat`, from `at` on."""

    def __init__(self, layers: Sequence[nn.Module], at: int) -> None:
        self.linears = [Linear(layer) for layer in layers]
        self.adapted = [each for each in self.linears if each.rank]
        self.inputs, self.rank, self._at = self.linears[0].inputs, 0, at
        for each in self.adapted:
            each.column, self.rank = self.rank, self.rank + each.rank
        self.end = at + self.rank * self.inputs
        for each in self.adapted:
            each.b_at, self.end = self.end, self.end + each.outputs * each.rank
        self.has_dropout = any(each.dropout for each in self.adapted)

    def narrow(self, x: Tensor, flat: Any) -> list[Any]:
        """x @ A.T, and then each adapter's dropout mask if there are any. Backward needs these."""
        if not self.has_dropout:
            return [x.mm(self._a(flat, 0, self.rank).t()) if self.rank else None]
        pairs = [torch.native_dropout(x, each.dropout, True) for each in self.adapted]
        parts = [
            dropped.mm(self._a(flat, each.column, each.rank).t())
            for each, (dropped, _) in zip(self.adapted, pairs, strict=True)
        ]
        return [torch.cat(parts, 1), *(mask for _, mask in pairs)]

    def forward(self, x: Tensor, narrow: Any, flat: Any) -> list[Tensor]:
        results = []
        for each in self.linears:
            results.append(y := each.forward(x))
            if each.rank:
                b_transposed = flat.as_strided((each.rank, each.outputs), (1, each.rank), each.b_at)
                y.addmm_(self._part(narrow, each), b_transposed, alpha=each.scale)
        return results

    def backward(
        self, gradients: list[Tensor], x: Tensor, kept: Sequence[Any], flat: Any, of_flat: Any
    ) -> Tensor:
        """The gradient of x. It fills its share of `of_flat`, and empties `gradients`."""
        (narrow, *masks), of_x = kept, None
        of_narrow: Any = None if narrow is None else torch.empty_like(narrow)
        for each in self.linears:
            gradient = gradients.pop(0)
            of_x = each.backward(gradient) if of_x is None else of_x.add_(each.backward(gradient))
            if each.bias is not None and each.bias.requires_grad:
                each.of_bias = _functions.bias_gradient(gradient, each.bias.dtype)
            if each.rank:
                place = (each.outputs, each.rank), (each.rank, 1), each.b_at
                options = {"beta": 0, "alpha": each.scale}
                self._part(of_narrow, each).addmm_(gradient, flat.as_strided(*place), **options)
                of_flat.as_strided(*place).addmm_(gradient.t(), self._part(narrow, each), **options)
        assert of_x is not None
        if self.rank and not masks:
            of_x.addmm_(of_narrow, self._a(flat, 0, self.rank))
            torch.mm(of_narrow.t(), x, out=self._a(of_flat, 0, self.rank))
        for each, mask in zip(self.adapted, masks, strict=False):
            part, place, gain = (
                self._part(of_narrow, each),
                (each.column, each.rank),
                1 / (1 - each.dropout),
            )
            of_x.addcmul_(part.mm(self._a(flat, *place)), mask, value=gain)
            torch.mm(part.t(), _drop_backward(x, mask, gain), out=self._a(of_flat, *place))
        return of_x

    def _a(self, flat: Tensor, row: int, rows: int) -> Tensor:
        return flat.as_strided((rows, self.inputs), (self.inputs, 1), self._at + row * self.inputs)

    def _part(self, narrow: Tensor, each: Linear) -> Tensor:
        return narrow if each.rank == self.rank else narrow.narrow(1, each.column, each.rank)


class Projections:
    """The groups of siblings in half a layer, and the parameters that autograd must know of."""

    def __init__(self, *groups: Sequence[nn.Module]) -> None:
        self.groups: list[Siblings] = []
        self.adapters: list[Tensor] = []
        for layers in groups:
            group = Siblings(layers, self.groups[-1].end if self.groups else 0)
            self.groups.append(group)
            self.adapters += [each.a for each in group.adapted] + [each.b for each in group.adapted]
        linears = (each for group in self.groups for each in group.linears)
        self._biased = [
            each for each in linears if each.bias is not None and each.bias.requires_grad
        ]
        self.parameters = self.adapters + [each.bias for each in self._biased]

    def flatten(self, dtype: torch.dtype) -> Any:
        """A copy, so that backward sees the adapters as forward did."""
        if not self.adapters:
            return None
        return _flatten(self.adapters).to(dtype)

    def gradients(self, of_flat: Any) -> list[Tensor]:
        """In the order of `parameters`, once every group's backward has run."""
        found = (
            _unflatten(of_flat.to(self.adapters[0].dtype), self.adapters) if self.adapters else []
        )
        return [*found, *(vars(each).pop("of_bias") for each in self._biased)]
