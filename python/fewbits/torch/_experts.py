"""Runs transformers' fused experts straight from their codes, with any LoRA adapters unmerged."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from fewbits._ops.products import Product
from fewbits.torch import _functions, _grouped, _mixing
from fewbits.torch._layers import ACTIVATIONS
from fewbits.torch._subclass import QuantizedWeight, pair_of

IMPLEMENTATION = "fewbits"  # its name in transformers' ExpertsInterface


class LowRank(NamedTuple):
    """An adapter on E experts: each one's weight gains scaling * up[:, :, e] @ down[e]."""

    down: Tensor  # (E, rank, inputs)
    up: Tensor  # (outputs, rank, E)
    scaling: float

    def product(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Each row meets only its own expert's factors, where that waits for no GPU."""
        is_plain = not torch.compiler.is_compiling() and type(rows) is Tensor
        if not is_plain or _are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return self._by_masking(rows, offsets)
        dtype = _functions.autocast_dtype(rows) or self.down.dtype
        if not rows.is_cpu:
            dtype = rows.dtype if rows.dtype == torch.bfloat16 else dtype
            sides = self.down.shape[1:], self.up.shape[:2]
            if not all(_grouped.never_waits(rows.device, dtype, *each) for each in sides):
                return self._by_masking(rows, offsets)
        hidden = _grouped.multiply(rows.to(dtype), self.down.to(dtype).mT, offsets) * self.scaling
        up = self.up.to(dtype).permute(2, 1, 0)
        return _grouped.multiply(hidden, up, offsets)  # type: ignore[no-any-return]

    def _by_masking(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """Each row meets every expert's `down`, and keeps its own: nothing waits for the GPU."""
        index = torch.arange(rows.shape[0], device=rows.device)[:, None]
        is_own = (offsets[:-1] <= index) & (index < offsets[1:])
        hidden = rows.to(self.down.dtype) @ self.down.flatten(0, 1).T
        hidden = hidden.view(rows.shape[0], *self.down.shape[:2]) * is_own[:, :, None]
        return (hidden.mT.flatten(1) * self.scaling) @ self.up.flatten(1).T


class _Pending(threading.local):
    """The adapters of the experts that this thread is about to call, by the stack's name."""

    def __init__(self) -> None:
        self.adapters: dict[str, Sequence[LowRank]] = {}


_pending = _Pending()


def runs_packed(module: Any) -> bool:
    """Whether the module's forward comes to `forward`."""
    chosen = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if chosen != IMPLEMENTATION or not _mixing.is_standard(module):
        return False
    own = module._parameters
    return all(type(own.get(name)) is QuantizedWeight for name in _mixing.weight_names(module))


@contextlib.contextmanager
def adapted(name: str, adapters: Sequence[LowRank]) -> Iterator[None]:
    """Around one call of a module that `runs_packed`."""
    _pending.adapters[name] = adapters
    try:
        yield
    finally:
        is_unused = _pending.adapters.pop(name, None) is not None
    if is_unused:
        raise RuntimeError(
            f"the adapter of {name} was left out, as the experts' forward has been replaced: call "
            "model.set_experts_implementation('eager')"
        )


def forward(module: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """One grouped product for each projection."""

    def project(name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        weight = module._parameters[name]
        rows = rows.to(_functions.autocast_dtype(rows) or rows.dtype)
        backward = bool(module.is_transposed) != weight._is_transposed
        product = Product(backward, True, activations=getattr(module, ACTIVATIONS, None))
        y = _functions.multiply(rows, pair_of(weight), None, product, offsets)
        for adapter in _pending.adapters.pop(name) if name in _pending.adapters else ():
            y = y + adapter.product(rows, offsets).to(y.dtype)
        return y

    return _mixing.mix(module, x, choices, shares, project)
