"""Sorts a group's parameters into native calls, and notices when the last step's still serve.

On hundreds of small tensors a step is bound by Python, where each look at a tensor costs some
100 ns. So the usual step looks at as little as is safe, a whole list at a time.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._arrays.torch_runner import SURE_ADDRESS, has_memory
from fewbits.optim._engine import Column, Team
from fewbits.torch.optim import _sharding
from fewbits.torch.optim._layout import Entry, Part

WHOLE_GROUP = None  # the key of a batch of plain parameters, on one device, with no overrides

_DTYPE, _GRAD = operator.attrgetter("dtype"), operator.attrgetter("grad")


class Batch(NamedTuple):
    """Parameters of one group that one native call can step."""

    override: Mapping[str, Any]
    process_groups: tuple[Any, ...]
    params: list[Tensor]
    shards: list[Tensor]  # this rank's part of each
    grads: list[Tensor]
    is_unchanged: bool = False  # the parameters lie where, and as, they did in the last step


class Plan:
    """A batch's team, and the addresses that it was made for.

    It keeps no tensor alive, so that state which is offloaded or dropped frees its memory.
    """

    def __init__(
        self, team: Team, batch: Batch, entries: list[Entry], parts: list[Part], counted: bool
    ) -> None:
        self.team, self._parts = team, parts
        self._counts = list(map(Tensor.numel, batch.shards))
        self._dtypes = list(map(_DTYPE, batch.shards))
        self._shapes = [(p.shape, p.dtype, p.device) for p in batch.shards]
        self._ordinal = batch.shards[0].get_device()
        self._keys = [part.values for part in parts] + ["step"] * counted
        self._scales = [part.scales for part in parts]
        self._is_8bit = [any(key in entry for key in self._scales) for entry in entries]
        tensors = self._tensors(entries)
        # Not their ids: a tensor that replaces another often gets both its id and its address.
        self._state = list(map(weakref.ref, tensors))
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def _tensors(self, entries: list[Entry]) -> list[Tensor]:
        tensors: list[Tensor] = []
        narrow = list(itertools.compress(entries, self._is_8bit))
        for keys, holders in ((self._keys, entries), (self._scales, narrow)):
            for key in keys:
                tensors += map(operator.itemgetter(key), holders)
        return tensors

    def has_state(self, entries: list[Entry], parts: list[Part]) -> bool:
        """False if anyone has dropped, replaced or moved a tensor of it."""
        try:
            tensors = self._tensors(entries)
            return (
                parts == self._parts
                and not [
                    0 for was, now in zip(self._state, tensors, strict=True) if was() is not now
                ]
                and list(map(Tensor.data_ptr, tensors)) == self._addresses
            )
        except (KeyError, TypeError, ValueError, RuntimeError):
            return False

    def has_params(self, params: list[Tensor]) -> bool:
        """The same address implies the same device."""
        last = self.team.last_params
        return last is not None and self._addresses_of(params) == last.addresses

    def describe_grads(self, grads: list[Tensor]) -> Column | None:
        """None unless they are plain, and like their parameters, which have not changed."""
        params, last = self.team.last_params, self.team.last_grads
        if not (params and (addresses := self._addresses_of(grads))):
            return None
        if last and last.addresses == addresses and last.dtypes == params.dtypes:
            return last  # they often come back there, even after zero_grad
        is_plain = (
            set(map(type, grads)) == {Tensor}
            and (min(addresses) >= SURE_ADDRESS or all(map(has_memory, grads)))
            and set(map(Tensor.get_device, grads)) == {self._ordinal}
            and not any(map(Tensor.is_neg, grads))
        )
        return Column(addresses, params.dtypes, in_bulk=True) if is_plain else None

    def _addresses_of(self, tensors: list[Tensor]) -> list[int] | None:
        """If they are contiguous, with the parameters' sizes and dtypes."""
        try:
            is_alike = (
                list(map(Tensor.numel, tensors)) == self._counts
                and list(map(_DTYPE, tensors)) == self._dtypes
                and all(map(Tensor.is_contiguous, tensors))
            )
            return list(map(Tensor.data_ptr, tensors)) if is_alike else None
        except RuntimeError:  # one has no memory of its own
            return None

    def has_shapes(self, params: list[Tensor]) -> bool:
        """Enough to keep the team for parameters that have moved, or are strided."""
        return self._shapes == [(p.shape, p.dtype, p.device) for p in params]


def entries_of(state: Mapping[Any, Entry], batches: Sequence[Batch]) -> Iterator[list[Entry]]:
    """Each batch's. They mostly lie in that order, which saves hashing every tensor in Python."""
    params = list(itertools.chain.from_iterable(batch.params for batch in batches))
    is_in_order = len(state) == len(params) and all(map(operator.is_, state, params))
    entries = iter(state.values()) if is_in_order else map(state.__getitem__, params)
    return (list(itertools.islice(entries, len(batch.params))) for batch in batches)


def split(
    group: Sequence[Any], overrides: Mapping[int, Mapping[str, Any]], last: Plan | None
) -> dict[object, Batch]:
    """`last` is the plan of the group's WHOLE_GROUP batch in the last step."""
    params, grads = list(group), list(map(_GRAD, group))
    if not all(map(operator.is_not, grads, itertools.repeat(None))):
        present = [grad is not None for grad in grads]
        params, grads = (list(itertools.compress(each, present)) for each in (params, grads))
    is_plain = not overrides or overrides.keys().isdisjoint(map(id, params))
    if is_plain and last and last.has_params(params):
        return {WHOLE_GROUP: Batch({}, (), params, params, grads, is_unchanged=True)}

    params = list(dict.fromkeys(params))  # torch.optim only warns of a parameter listed twice
    if (
        is_plain
        and len({param.device for param in params}) == 1
        and set(map(type, params)) == {torch.nn.Parameter}
    ):
        return {WHOLE_GROUP: Batch({}, (), params, params, list(map(_GRAD, params)))}

    batches: dict[object, Batch] = {}
    for param in params:
        override, shard, grad = overrides.get(id(param), {}), param, param.grad
        groups: tuple[Any, ...] = ()
        if _sharding.is_distributed(param):
            shard, grad = _sharding.local(param), _sharding.local_gradient(param)
            groups = _sharding.groups_of(param)
        key = (shard.device, groups, *((name, id(value)) for name, value in override.items()))
        if key not in batches:
            batches[key] = Batch(override, groups, [], [], [])
        batch = batches[key]
        batch.params.append(param)
        batch.shards.append(shard)
        batch.grads.append(grad)
    return batches
