"""How to compute any rows of the logits: products of the head, and what was done to them since.

A formula holds no tensor that has a gradient. It names those by keys, and asks a `Fetch` for them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fewbits.torch._functions import autocast_dtype, versions_of
from fewbits.torch._subclass import QuantizedWeight
from fewbits.torch._weights import parts_of

Rows = Tensor | None  # indices of tokens, or None for all
Fetch = Callable[[object, Rows], Tensor]


class Formula(Protocol):
    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        """A matrix with a row to a token."""


def rows_of(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor if rows is None else tensor.flatten(0, -2)[rows.to(tensor.device)]


def autocast_as(device: str, dtype: torch.dtype | None) -> Any:
    """Its cache is off, since that would keep a copy of a trained weight for each chunk."""
    return torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False)


@contextlib.contextmanager
def own_graph() -> Iterator[None]:
    """For a graph that is used up at once, which checkpointing and offloading must not see."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


def gradients(
    y: Tensor, inputs: Sequence[Tensor], grad_y: Tensor | None = None, is_graphed: bool = False
) -> list[Any]:
    """None for each input that needs none."""
    wanted = [each for each in inputs if each.requires_grad]
    with torch._C._DisableAutocast():
        found = iter(
            torch.autograd.grad(y, wanted, grad_y, create_graph=is_graphed, allow_unused=True)
        )
    return [next(found) if each.requires_grad else None for each in inputs]


class Projection:
    """One call of a linear layer. `keys` name its input, and then its trained parameters.

    A layer that `is_plain` is copied as it is now, less its tensors. Any other is called itself.
    """

    is_watched = False  # someone has asked for the gradient of its logits

    def __init__(self, layer: Any, x: Tensor, device: torch.device, is_plain: bool) -> None:
        own = layer._parameters
        self.trained = [name for name, p in own.items() if p is not None and p.requires_grad]
        self.keys = [object() for _ in range(1 + len(self.trained))]
        self._device, self._autocast = device, autocast_dtype(x)
        self._layer, self._is_plain = layer, is_plain
        self._frozen: list[Tensor] = []
        if is_plain:
            kept = {n: _held(p) for n, p in own.items() if n not in self.trained}
            self._layer = with_parameters(layer, kept)
            weight = parts_of(layer)
            self._frozen = [p for p in kept.values() if type(p) is Tensor]
            self._frozen += weight.parts if weight else []
        self._versions = versions_of(self._frozen)

    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        if versions_of(self._frozen) != self._versions:
            raise RuntimeError(
                "the logits are computed when they are first read, but a frozen weight of the "
                "model's head has been modified by an inplace operation since the forward pass: "
                "read them before that, or set FEWBITS_OPTIMIZE=0"
            )
        x, layer = fetch(self.keys[0], rows), self._layer
        with autocast_as(x.device.type, self._autocast):
            if not self._is_plain:
                y: Tensor = layer(x[None] if x.ndim == 2 else x)
            else:
                pairs = zip(self.trained, self.keys[1:], strict=True)
                trained = {name: fetch(key, None) for name, key in pairs}
                layer = with_parameters(layer, layer._parameters | trained)
                y = type(layer).forward(layer, x.to(self._device))
        return y.flatten(0, -2)


def _held(parameter: Any) -> Any:
    """So that it outlasts a move of the model, which gives a parameter other data."""
    return parameter.detach() if type(parameter) in (nn.Parameter, QuantizedWeight) else parameter


def with_parameters(layer: Any, parameters: dict[str, Any]) -> Any:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _parameters=parameters)
    return twin


class Broadcast(NamedTuple):
    """A tensor that is the same for every token."""

    key: object

    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        tensor = fetch(self.key, None)
        return tensor.flatten() if tensor.ndim else tensor


class RowWise(NamedTuple):
    """An operation that takes each token's row by itself. Autocast has had its say."""

    operation: Callable[..., Tensor]
    arguments: Sequence[Any]
    options: dict[str, Any]

    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        given = [a.compute(fetch, rows) if hasattr(a, "compute") else a for a in self.arguments]
        with torch._C._DisableAutocast():
            return self.operation(*given, **self.options)


class Selection(NamedTuple):
    """Some of the tokens, such as all but the last of each sequence."""

    source: Formula
    rows: Tensor

    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        chosen = self.rows if rows is None else self.rows[rows.to(self.rows.device)]
        return self.source.compute(fetch, chosen)
