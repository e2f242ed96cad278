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


def generator_of(device: torch.device) -> torch.Generator:
    is_cpu = device.type == "cpu"
    return torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]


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


class Frozen:
    """A layer's frozen tensors, which are too large to copy, and so must stay as they are."""

    def __init__(self, floats: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        self._floats, self._all = floats, [*floats, *parts]
        self._versions, self._edges = versions_of(self._all), [*map(_edges, floats)]

    def check_versions(self) -> None:
        self._require(versions_of(self._all) == self._versions)

    def check_values(self) -> None:
        """An edit through `.data`, as in a merge, counts no version. This waits for the device."""
        for tensor, edges in zip(self._floats, self._edges, strict=True):
            if not (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._require(_edges(tensor).allclose(edges, rtol=0, atol=0, equal_nan=True))

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise RuntimeError(
                "the logits are computed when they are first read, but a frozen weight of the "
                "model's head has been modified by an inplace operation since the forward pass: "
                "read them before that, or set FEWBITS_OPTIMIZE=0"
            )


def _edges(tensor: Tensor) -> Tensor:
    """A copy of a row and a column, which an edit of any column or any row crosses."""
    return torch.cat([tensor[0], tensor[:, 0]]) if tensor.ndim == 2 else tensor.clone()


class Projection:
    """One call of a linear layer. `keys` name its input, and then its trained parameters.

    A layer that `is_plain` is copied as it is now, less its tensors. Any other is called itself.
    """

    is_watched = False  # someone has asked for the gradient of its logits

    def __init__(self, layer: Any, x: Tensor, device: torch.device, is_plain: bool) -> None:
        own = layer._parameters
        self.trained = [name for name, p in own.items() if p is not None and p.requires_grad]
        self._device, self._autocast = device, autocast_dtype(x)
        self._layer, self.is_plain = layer, is_plain
        floats: list[Tensor] = []
        if is_plain:
            kept = {n: _held(p) for n, p in own.items() if n not in self.trained}
            self._layer = with_parameters(layer, kept)
            floats = [p for p in kept.values() if type(p) is Tensor]
        weight = parts_of(layer) if is_plain else None
        self._frozen = Frozen(floats, weight.parts if weight else [])
        self.keys = [self._frozen, *(object() for _ in self.trained)]

    def compute(self, fetch: Fetch, rows: Rows) -> Tensor:
        self._frozen.check_versions()
        x, layer = fetch(self.keys[0], rows), self._layer
        with autocast_as(x.device.type, self._autocast):
            if not self.is_plain:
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
