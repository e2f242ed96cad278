"""The MLP of a long sequence, in tiles of tokens, so that its hidden layer is never whole.

The layer's record leaves it out, as it does attention. It has a record of its own, which shows
whether it takes each token by itself. The backward pass computes each tile again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._record.graph import Unsupported
from fewbits.hf._training.formulas import autocast_as, generator_of, gradients, own_graph
from fewbits.torch._functions import autocast_dtype

# Elements of the hidden layer. From the last on, attention takes far longer than tiles cost.
_TILE, _FEWEST, _ALWAYS = 2**26, 2**27, 2**29
_BYTES = 24  # of a whole layer's backward pass, for each of those, with room to spare
_FEWEST_TOKENS = 2**11  # with fewer, no MLP is wide enough to be worth a look


def _hidden_size(mlp: nn.Module, x: Tensor) -> int:
    widths = (each.out_features for each in mlp.modules() if isinstance(each, nn.Linear))
    return max(widths, default=0) * x.shape[0] * x.shape[1]


def _spare_bytes(device: torch.device) -> float:
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)(device)
    total = torch.cuda.get_device_properties(device).total_memory
    return share * total - torch.cuda.memory_allocated(device)


def is_wanted(layer: Any, x: Tensor) -> bool:
    mlp = layer._modules.get("mlp")
    if x.shape[0] * x.shape[1] < _FEWEST_TOKENS or mlp is None or "forward" in vars(mlp):
        return False
    size = _hidden_size(mlp, x)
    if size < _FEWEST or size >= _ALWAYS:
        return size >= _ALWAYS
    return size * _BYTES > _spare_bytes(x.device) if x.is_cuda else 2 * size >= _ALWAYS


def run(find: Callable[..., Any], mlp: Any, *arguments: Any, **named: Any) -> Any:
    """`find` is that of `recorded`."""
    own, x = type(mlp).forward, arguments[0] if len(arguments) == 1 and not named else None
    if type(x) is not Tensor or x.ndim != 3 or (size := _hidden_size(mlp, x)) <= _TILE:
        return own(mlp, *arguments, **named)
    count = max(1, min(-(-size // _TILE), x.shape[1] // 2))
    try:
        ways = [find(own, mlp, (tile,), {}) for tile in x.tensor_split(count, 1)]
        if not all(getattr(way, "takes_tokens_apart", False) for way in ways):
            return find(own, mlp, arguments, {})(own, mlp, arguments, {})
    except Unsupported:
        return own(mlp, x)
    tiles = _Tiles([functools.partial(way, own, mlp) for way in ways], x, ways[0].trained)
    # Checkpointing stops recomputing once all is saved, so the tiles come after that.
    link = _Saving.apply(tiles, x, *tiles.trained)  # type: ignore[no-untyped-call]
    return _Computing.apply(tiles, link)  # type: ignore[no-untyped-call]


class _Tiles:
    def __init__(self, runs: list[Any], x: Tensor, trained: list[Tensor]) -> None:
        self._runs, self.trained, self._device = runs, trained, x.device
        self._autocast, self._draws = autocast_dtype(x), generator_of(x.device).get_state()
        self.passed: Any = x  # to the second node, and then the gradient back from it

    def forward(self) -> Tensor:
        tiles, self.passed = self.passed.tensor_split(len(self._runs), 1), None
        return torch.cat([run((x,), {}) for run, x in zip(self._runs, tiles, strict=True)], 1)

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        now = (generator := generator_of(self._device)).get_state()
        generator.set_state(self._draws)
        try:
            yield
        finally:
            generator.set_state(now)

    def backward(self, x: Tensor) -> list[Any]:
        gradient, self.passed, count = self.passed, None, len(self._runs)
        if gradient is None:  # as for second derivatives, which the layer's own forward gives
            return [None] * (1 + len(self.trained))
        of_tiles, totals = [], [None] * len(self.trained)
        with self._same_draws():
            for index, run in enumerate(self._runs):
                with own_graph(), autocast_as(self._device.type, self._autocast):
                    tile = x.detach().tensor_split(count, 1)[index].requires_grad_(x.requires_grad)
                    y = run((tile,), {})
                seed = gradient.tensor_split(count, 1)[index]
                own, *found = gradients(y, [tile, *self.trained], seed)
                of_tiles.append(own)
                totals = [*map(_add, totals, found)]
        return [torch.cat(of_tiles, 1) if x.requires_grad else None, *totals]


def _add(total: Any, share: Any) -> Any:
    """In float32, as a whole product would sum."""
    return total if share is None else share.float() if total is None else total + share


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tiles: _Tiles, x: Tensor, *_: Tensor) -> Tensor:
        context.tiles = tiles
        context.save_for_backward(x)
        return x.new_empty(0)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, *context.tiles.backward(*context.saved_tensors)


class _Computing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tiles: _Tiles, link: Tensor) -> Tensor:
        context.tiles, context.link = tiles, link.detach()
        context.set_materialize_grads(False)
        return tiles.forward()

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        context.tiles.passed = gradient[0]
        return None, context.link
