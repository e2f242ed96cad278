"""Finds or makes the record of a call for any number of tokens.

It comes from a run on a prime number of them, which then shows in every size that depends on it.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fewbits._record.lengths import FEWEST_TOKENS, prime_for
from fewbits.hf._generation import records, step
from fewbits.hf._generation.records import Record, Shelf

MOST_BYTES = 2 << 30  # of a replay's temporaries
TOO_LONG = "it is so long that the host's time no longer counts"

_MOST_VARIANTS = 3  # records for one kind of call, each for a range of lengths


def axis_of(name: Hashable) -> int:
    return 1 if name == "inputs_embeds" else -1


class AnyLength(abc.ABC):
    """`inputs` have `size` tokens each. `kind` is all else that decides which record serves."""

    def __init__(
        self,
        model: Any,
        inputs: dict[Hashable, Tensor],
        size: int,
        kind: Hashable,
        device: torch.device,
    ) -> None:
        self._model, self._inputs, self.size, self._device = model, inputs, size, device
        shapes = [(n, x.select(axis_of(n), 0).shape, x.dtype) for n, x in inputs.items()]
        self.key = *shapes, kind, records.modes_of(device)

    @abc.abstractmethod
    def _observe(self, shelf: Shelf, size: int) -> Record | None:
        """Of a run on so many tokens of its own."""

    @abc.abstractmethod
    def _try(self, record: Record, size: int) -> None:
        """Replays it on such tokens, so that it cannot fail first on the user's."""

    def find(self, shelf: Shelf) -> tuple[Record | None, int]:
        """Its record, or else on how many tokens to make one: 0 if that would not help."""
        fewest, count = FEWEST_TOKENS, 0
        for record in shelf.current(self.key):
            if self.suits(record):
                return shelf.put(record), 0
            count += 1 if self.size >= record.free.least else _MOST_VARIANTS
            if self.size > record.free.most:
                fewest = max(fewest, int(record.free.most) + 1)
        return None, fewest if count < _MOST_VARIANTS else 0

    def suits(self, record: Record) -> bool:
        """If the model is still as it was."""
        if record.key != self.key or not record.free.admits(self.size):
            return False
        inputs = {name: self._placed(self._inputs[name]) for name in record.checks.inputs}
        return record.checks.hold(self._device, inputs, self.size)

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, copy=True, memory_format=torch.contiguous_format)

    def record(self, shelf: Shelf, fewest: int) -> Record:
        """From runs of its own, which leave the model and the call as they were."""
        model, size = self._model, self._size_for(fewest)
        if records.is_sharded(model):
            return records.refusal(model, self.key, shelf.tracer, records.SHARDED)
        with records.untouched(model):
            try:
                record = self._observe(shelf, size) or self._observe(shelf, size)
                if record and record.free.is_prime:
                    record.free.least = max(record.free.least, 2)  # an axis of one has any stride
                if record and not record.refusal:
                    self._try(record, size)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except records.FAILURES as error:
                return records.refusal(
                    model, self.key, shelf.tracer, f"it fails on another length: {error}"
                )
        return record or records.refusal(model, self.key, shelf.tracer, "it runs a hook or a patch")

    def _stretched(self, size: int) -> dict[str, Tensor]:
        """The inputs, with so many tokens."""
        given = {}
        for name, tensor in self._inputs.items():
            places = torch.arange(size, device=tensor.device)
            tensor = tensor.index_select(axis_of(name), places % self.size)
            if name == step.POSITIONS:
                tensor = places.to(tensor.dtype).expand_as(tensor)
            given[str(name)] = self._placed(tensor)
        return given

    def _size_for(self, fewest: int) -> int:
        others = (x.select(axis_of(name), 0).shape for name, x in self._inputs.items())
        return prime_for(self._model, fewest, itertools.chain(*others))
