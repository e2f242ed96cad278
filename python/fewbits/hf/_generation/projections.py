"""A fused step's linear layers, with their LoRA adapters."""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fewbits.hf._generation.program import DenseProduct, Product, Program
from fewbits.hf._generation.survey import Survey
from fewbits.hf._inspection import Unserved, split_adapters
from fewbits.torch._weights import compute_dtype_of, threshold_of

_MOST_DENSE_ROWS = 8  # with more, PyTorch's matmul is faster on the CPU too


class _Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    y: Tensor


class Projector:
    def __init__(self, program: Program, survey: Survey) -> None:
        self._program, self._weights = program, survey.weights
        self.left_to_pytorch: set[str] = set()

    def project(self, x: Tensor, owner: nn.Module, names: Sequence[str]) -> list[Tensor]:
        """Records up to three of a module's layers that read one x, and gives their results."""
        program, results, products, rounds = self._program, [], [], []
        for name in names:
            layer = getattr(owner, name)
            base, adapters = split_adapters(layer)
            y = program.buffer(name, len(x), base.out_features)
            results.append(y)
            if (q := self._weights.get((base, "weight"))) is not None and adapters is not None:
                self._check_dtype(base)
                products.append(Product(q, y, base.bias, threshold_of(base)))
            elif type(base) is nn.Linear and adapters is not None and self._suits_dense(x, base):
                program.dense([DenseProduct(x, base.weight, y)])
            else:
                self.call(name, layer, x, y)
                continue
            rounds.append([_Adapter(*each.weights, each.scale, y) for each in adapters])
        if products:
            program.multiply(x, products)
        for side_by_side in itertools.zip_longest(*rounds):
            self._adapt(x, [adapter for adapter in side_by_side if adapter is not None])
        return results

    def call(self, name: str, module: nn.Module, x: Tensor, y: Tensor) -> None:
        """Leaves a module to its own forward."""
        self.left_to_pytorch.add(name)
        own = weakref.proxy(module)
        self._program.python(lambda: y.copy_(own(x[:, None])[:, 0]))

    def _suits_dense(self, x: Tensor, layer: Any) -> bool:
        is_small = x.device.type == "cpu" and len(x) <= _MOST_DENSE_ROWS
        return (
            is_small
            and layer.bias is None
            and layer.weight.shape == (layer.out_features, x.shape[1])
        )

    def _check_dtype(self, layer: Any) -> None:
        # One 16-bit type is as good as the other, but float32 would lose the tensor cores.
        wanted = compute_dtype_of(layer, self._program.dtype)
        if self._program.dtype == torch.float32 != wanted:
            raise Unserved(f"the model is in float32, but its layers compute in {wanted}")

    def _adapt(self, x: Tensor, adapters: Sequence[_Adapter]) -> None:
        alike = collections.defaultdict(list)
        for index, (a, b, scale, y) in enumerate(adapters):
            if a.shape[1] != x.shape[1] or b.shape != (y.shape[1], len(a)):
                raise Unserved("an adapter does not fit its layer")
            narrow = self._program.buffer(f"adapter {index}", len(x), len(a), dtype=a.dtype)
            pair = DenseProduct(x, a, narrow), DenseProduct(narrow, b, y, scale)
            alike[a.dtype, b.dtype].append(pair)
        for pairs in alike.values():
            self._program.dense([down for down, _ in pairs])
            self._program.dense([up for _, up in pairs], accumulate=True)
