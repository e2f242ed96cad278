"""A module and its arguments as a key, so that all that are alike can share one record.

Two calls with one key run the same Python on the same values, but for what their tensors hold and
where those lie. So the record of one serves the other, with its tensors in the same order.
"""

from __future__ import annotations

import collections
import functools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._record.graph import Buffer, Kind, Node, Unsupported, View, view_of
from fewbits._record.lengths import FreeSize
from fewbits._record.relocatable import Sized, for_pytorch
from fewbits._record.schedule import Schedule
from fewbits._record.snapshot import IDLE, PLAIN, SCALARS
from fewbits.torch._guard import Guard

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_TABLES = frozenset((dict, collections.OrderedDict, set))
_UNREAD = frozenset(IDLE)
_MOST_THREADS = 8  # for which launches stay bound


class Likeness:
    def __init__(self, module: nn.Module, arguments: Any, outside: Collection[str]) -> None:
        """`outside` names those of the module's attributes that its forward does not meet."""
        self._given = module, arguments, outside
        self.tensors: list[Tensor] = []
        # The key has only the identities of these, so a snapshot must watch them, and hold them.
        self.shared: list[Any] = []
        self._key: list[Any] = [type(module)]
        self._seen = {id(module): (0, module)}  # which keeps each identity from being reused
        self._storages: dict[int, int] = {}
        try:
            with torch._C.DisableTorchFunction():
                self._add_object(module, outside)
                self._add(arguments)
        except RuntimeError as error:  # such as too deep a chain, or a tensor with no memory
            raise Unsupported(f"it holds something that cannot be compared ({error})") from error
        self.key = tuple(self._key)

    def holds(self) -> bool:
        """Whether nothing has changed since."""
        try:
            now = Likeness(*self._given)
        except Unsupported:
            return False
        return now.key == self.key and all(map(operator.is_, now.tensors, self.tensors))

    def _add_items(self, table: Any) -> None:
        key = self._key
        key.append(len(table))
        for name, value in table.items():
            kind = type(value)
            if type(name) is not str:
                self._add_each((name, value))
            elif kind in PLAIN:
                key += name, kind, value
            elif kind in _TABLES and not value:  # as most of a module's are
                key += name, kind, 0
            else:
                key.append(name)
                self._add(value)

    def _add(self, value: Any) -> None:
        key, kind = self._key, type(value)
        key.append(kind)
        if kind is tuple:  # whose identity nothing can come of
            self._add_each(value)
        elif seen := self._seen.get(identity := id(value)):
            key.append(-1 - seen[0])
        elif (adder := _adder_of(kind)) is None:  # type: ignore[arg-type]
            key.append(value)
        elif kind is not Guard:
            self._seen[identity] = len(self._seen), value
            adder(self, value)

    def _add_each(self, values: Any) -> None:
        key = self._key
        key.append(len(values))
        for each in values:
            if (kind := type(each)) in PLAIN:
                key += kind, each
            else:
                self._add(each)

    def _add_module(self, module: nn.Module) -> None:
        self._add_object(module, _UNREAD)

    def _add_other(self, value: Any) -> None:
        if isinstance(value, types.MethodType):
            self._add_each((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self._add_each((value.func, value.args, value.keywords))
        elif isinstance(value, weakref.ref):
            self._add(value())
        elif isinstance(value, (dict, *_SEQUENCES)):
            (self._add_items if isinstance(value, dict) else self._add_each)(value)
            self._add_items(getattr(value, "__dict__", {}))
        elif hasattr(value, "__dict__") and not isinstance(value, _CODE):
            self._add_object(value, ())
        else:
            self.shared.append(value)
            self._key.append(id(value))

    def _add_object(self, value: Any, unread: Collection[str]) -> None:
        self.shared.append(kind := type(value))
        if kind.__module__.startswith("peft."):  # what its layers were made with, their names too
            unread = ("kwargs", *unread)
        self._add_items({n: v for n, v in vars(value).items() if n not in unread})

    def _add_tensor(self, tensor: Any) -> None:
        self._key += tensor.dtype, tensor.device, tensor.shape, tensor.layout
        if tensor.layout is not torch.strided:
            return
        self._key += tensor.stride(), tensor.is_conj(), tensor.is_neg()
        if hasattr(tensor, "__tensor_flatten__"):
            names, facts = tensor.__tensor_flatten__()
            self._add_each((*names, facts, *(getattr(tensor, name) for name in names)))
            return
        address = tensor.untyped_storage().data_ptr()
        first = self._storages.setdefault(address, len(self.tensors))
        self._key += tensor.storage_offset(), address % 16, first
        self.tensors.append(tensor)
        self._add_items(vars(tensor))


@functools.lru_cache(1024)
def _adder_of(kind: type) -> Callable[[Likeness, Any], None] | None:
    """None for scalars. Every call of a block walks it anew, so each type is sorted only once."""
    if issubclass(kind, SCALARS):
        return None
    if issubclass(kind, Tensor):
        return Likeness._add_tensor
    if kind is dict:
        return Likeness._add_items
    is_module = issubclass(kind, nn.Module) and not issubclass(kind, (dict, *_SEQUENCES))
    return Likeness._add_module if is_module else Likeness._add_other


class SharedSchedule:
    """A record's launches, for weights and inputs that are given at each run."""

    def __init__(
        self, nodes: list[Node], outputs: list[View], free: FreeSize, device: torch.device
    ) -> None:
        if any(view.buffer.kind is Kind.WEIGHT for node in nodes for view in node.changes):
            raise Unsupported("it edits an input or a weight in place")
        if any(view.buffer.kind is Kind.CONSTANT for view in outputs):
            raise Unsupported("it returns a constant")
        views = [*outputs, *(view for node in nodes for view in node.reads)]
        self._places = {view.buffer: 0 for view in views if view.buffer.kind is Kind.WEIGHT}
        self._schedule = Schedule.fused([*map(for_pytorch, nodes)], outputs, free, device)
        held: dict[Buffer, View] = {}
        self._held = held
        self._sized = functools.lru_cache(_MOST_THREADS)(lambda _: Sized(free, device, 0, held))

    def locate(self, own: list[Tensor], others: list[Tensor]) -> bool:
        """Finds its buffers among a likeness's tensors and a snapshot's, unless one is in both."""
        tensors = own + others
        with torch._C.DisableTorchFunction():
            addresses = [each.untyped_storage().data_ptr() for each in tensors]
            # Of several in one storage, the one that starts first, since offsets count from it.
            order = sorted(range(len(tensors)), key=lambda i: -tensors[i].storage_offset())
            places = {addresses[i]: i for i in order}
            self._places = {b: places[b.held] for b in self._places if b.held in places}
            self._held.update({b: view_of(b, tensors[i]) for b, i in self._places.items()})
        return not set(addresses[: len(own)]) & set(addresses[len(own) :]) - {0}

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        sized, outputs = self._sized(threading.get_ident()), self._schedule.outputs
        memory = sized.memory({buffer: tensors[i] for buffer, i in self._places.items()})
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            sized.run(self._schedule, (frozenset(view.buffer for view in outputs),), memory)
            return [sized.getter(view)(memory) for view in outputs]
