"""Finds or makes the record that serves a call of a decoder layer in training."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from fewbits._record.graph import UNFORESEEN, Unsupported
from fewbits._record.lengths import FEWEST_TOKENS, FreeSize, prime_for
from fewbits._record.replay import backend_of
from fewbits._record.snapshot import Snapshot
from fewbits._record.tracer import Tracer
from fewbits.hf._generation import records
from fewbits.hf._inspection import has_global_hooks, has_hooks
from fewbits.hf._training import tiles
from fewbits.hf._training.arguments import ROUTERS, Arguments, collected, collecting
from fewbits.hf._training.formulas import own_graph
from fewbits.hf._training.recording import CHANGES, Observation, Record, Recorded, Untrusted

_MOST_RECORDS = 8
# A layer that keeps changing is left alone: it has so many tries, and one as its calls double.
_FIRST_TRIES = 8

_shelves: weakref.WeakKeyDictionary[nn.Module, _Shelf] = weakref.WeakKeyDictionary()


def find(own: Callable[..., Any], layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """What runs the call, given the same as this. Unsupported if nothing does."""
    is_training = layer.training or (torch.is_grad_enabled() and _has_trained_adapter(layer))
    if not is_training or torch.is_inference_mode_enabled():
        raise Unsupported("it is not in training mode")
    if has_global_hooks() or torch.is_anomaly_enabled():
        raise Unsupported("a hook is registered on all modules, or anomalies are being detected")
    shelf = _shelves.get(layer) or _shelves.setdefault(layer, _Shelf())
    return shelf.find(own, layer, Arguments(arguments, named))


def _in_tiles(mlp: Any, *arguments: Any, **named: Any) -> Any:
    return tiles.run(find, mlp, *arguments, **named)


def _has_trained_adapter(layer: Any) -> bool:
    """Other parameters require a gradient as they are loaded, which shows no wish to train."""
    adapted = (each for each in layer.modules() if "base_layer" in each._modules)
    return any(
        p.requires_grad
        for each in adapted
        for n, p in each.named_parameters()
        if "base_layer" not in n
    )


class _Shelf:
    """The latest few records of one layer. It refers to none of the layer's memory."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._calls = self._tries = 0
        self.tracer = records.new_tracer()  # of the latest call that was watched for effects

    def find(self, own: Callable[..., Any], layer: Any, arguments: Arguments) -> Any:
        if arguments.has_cache and not torch.is_grad_enabled():
            raise Unsupported("it is generating")
        is_tiled = ROUTERS not in collected() and tiles.is_wanted(layer, arguments.leader)
        key = own, arguments.key, records.modes_of(arguments.device), is_tiled
        self._calls += 1
        record, tensors = self._current(key, arguments.size)
        if record is None or not (record.plan or record.refusal):
            try:
                record = self._make(own, layer, arguments, key, record)
            except Untrusted:
                return _Watched(self, key)
            tensors = record.snapshot.tensors()
        if record.refusal:
            raise Unsupported(record.refusal)
        record.check(arguments)
        return Recorded(record, tensors, arguments.size)

    def _current(self, key: Hashable, size: int) -> tuple[Record | None, Any]:
        """Failing all else, one that is only for more tokens, since no other could be made."""
        fitting = [each for each in self._records if each.key == key and size <= each.free.most]
        for record in sorted(fitting, key=lambda each: size < each.free.least):
            if (tensors := record.tensors()) is not None:
                return self.put(record), tensors
        return None, None

    def put(self, record: Record) -> Record:
        self._records = [record, *(r for r in self._records if r is not record)][:_MOST_RECORDS]
        return record

    def refuse(self, layer: Any, key: Hashable, tracer: Tracer, reason: str) -> Record:
        """For as long as the same code would run."""
        snapshot = Snapshot(layer, tracer, only_structure=True)
        return self.put(Record(key, FreeSize(1, False), snapshot, reason))

    def _make(
        self, own: Any, layer: Any, arguments: Arguments, key: Any, pending: Record | None
    ) -> Record:
        if self._tries >= _FIRST_TRIES + self._calls.bit_length():
            raise Unsupported("it, or the size of its batch, changes too often to be recorded")
        with collecting({name: [] for name in collected() if name != ROUTERS}):
            _check_layer(layer, arguments.device)
        self._tries += 1
        self._records = [each for each in self._records if each is not pending]
        ends = [r.free.most for r in self._records if r.key == key and r.free.most < arguments.size]
        size = prime_for(layer, int(max([FEWEST_TOKENS - 1, *ends])) + 1, arguments.fixed_sizes())
        observation = Observation(own, layer, arguments, size, _in_tiles if key[-1] else None)
        try:
            with records.LOCK, records.without_collections(), records.untouched(layer), own_graph():
                return self.put(observation.record(key, self.tracer if pending else None))
        except Untrusted:
            raise
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Unsupported("there is no memory to record it") from error
        except Unsupported as error:
            reason = str(error)
        except Exception as error:  # a fault of ours may cost speed, but not the call
            reason = f"the layer {UNFORESEEN} ({error!r})"
        return self.refuse(layer, key, observation.tracer, reason)


def _check_layer(layer: Any, device: torch.device) -> None:
    """What must not even be run on stand-ins. The layer's own hooks lie outside its forward."""
    backend_of(device)
    records.check_model(layer)
    for module in [*layer.modules()][1:]:
        if has_hooks(module):
            raise Unsupported("a module has a hook")
        if vars(module).get("merged_adapters") and vars(module).get("_disable_adapters"):
            raise Unsupported("an adapter is about to be unmerged")
    for each in layer.parameters():
        if each.requires_grad and (type(each) is not nn.Parameter or each._backward_hooks):
            raise Unsupported("a trained parameter is sharded, or has a hook")


class _Watched:
    """A call by the layer's own forward, which runs code from outside the known packages.

    Such code is never given stand-ins until it has been seen to have no effects. That takes two
    calls: one to learn what it could change, and one to see that it does not.
    """

    reason = "code of its own is being watched for effects"

    def __init__(self, shelf: _Shelf, key: Hashable) -> None:
        self._shelf: _Shelf | None = shelf
        self._key = key

    def __call__(self, own: Any, layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
        call = functools.partial(own, layer, *arguments, **named)
        shelf, self._shelf, tracer, before = self._shelf, None, records.new_tracer(), None
        if shelf is None:  # it is being recomputed
            return call()
        with contextlib.suppress(Unsupported):
            before = Snapshot(layer, shelf.tracer)
        with tracer.tracing():
            result = call()
        is_known, shelf.tracer = tracer.foreign <= shelf.tracer.foreign, tracer
        if tracer.effect or not (before and before.holds()):
            shelf.refuse(layer, self._key, tracer, tracer.effect or CHANGES)
        elif is_known:
            shelf.put(Record(self._key, FreeSize(1, False), before))
        return result
