"""Observes one real call, and lists what it does to tensors.

The call is never disturbed: whatever cannot be recorded is noted as the refusal, and the call goes
on to its own result. So hooks and patches run just as often as they would have.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from fewbits._record import collectives, inputs, operators
from fewbits._record.graph import (
    UNFORESEEN,
    Buffer,
    Check,
    Kind,
    Node,
    Unsupported,
    View,
    is_dense,
    leaves,
    mapped,
    needed,
    transfer,
    view_of,
)
from fewbits._record.lengths import DEPENDS, Affine, FreeSize, Length
from fewbits._record.past import Past
from fewbits._record.replay import autocast_of
from fewbits._record.shapes import Shapes

aten = torch.ops.aten

_MOST_CONSTANT = 1 << 20  # elements; a larger one is made anew in each replay


def _is_only_for_shapes(named: dict[str, Any]) -> bool:
    """As DTensor runs an operation once, to learn how its result is sharded."""
    is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_fake or named.get("device") == torch.device("meta")


class Recorder(TorchDispatchMode):
    def __init__(self, free: FreeSize, device: torch.device, names: dict[int, str]) -> None:
        """`names` has each module's by its id, to say where a refusal arose."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.free, self.device, self._names = free, device, names
        self.devices = {device}  # more, for a model that is split over several
        self.nodes: list[Node] = []
        self.checks: list[Check] = []
        self.refusal: str | None = None
        self.is_paused = self.may_communicate = False
        self.given: dict[int, Affine | None] = {}  # the Lengths that the present call was passed
        self.ignored: set[Buffer] = set()  # counters that the caller keeps
        self.counted_on_host: set[Buffer] = set()  # positions, which the record has on its device
        self.past, self._shapes = Past(self), Shapes(self)
        # A weak reference keeps a storage's identity from being reused, but not its memory.
        self._buffers: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._transfers: dict[Any, View] = {}  # by their source, device and dtype
        self._thread = threading.get_ident()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under it, and the wrapper that this asks for is slow."""
        return False

    @property
    def is_recording(self) -> bool:
        return not (self.is_paused or self.refusal) and threading.get_ident() == self._thread

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # or casts of weights that it holds would go unseen
        try:
            with self, self._shapes:
                yield
        finally:
            # In PyTorch 2.8, their weak references would keep dead storages' Python objects.
            del self._buffers

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                yield
        finally:
            self.is_paused = before

    def recording(self) -> Any:
        """For operations that stand in for the one that is being dispatched."""
        is_active = self in _get_current_dispatch_mode_stack()
        return contextlib.nullcontext() if is_active else self

    def refuse(self, reason: str) -> None:
        """The first reason counts, and it names the innermost module that is running."""
        if self.refusal is None:
            frame: Any = sys._getframe()
            while frame and not (
                frame.f_code is nn.Module._call_impl.__code__
                and id(frame.f_locals["self"]) in self._names
            ):
                frame = frame.f_back
            name = frame and self._names[id(frame.f_locals["self"])]
            self.refusal = f"{name or 'the model'} {reason}"

    def length(self, value: int, form: Affine | None) -> Length:
        return Length(value, form, self.free, self.refuse)

    def view(self, tensor: Tensor) -> View:
        """A tensor that no recorded step made is taken for a weight."""
        with torch._C.DisableTorchFunction():
            if tensor.is_conj() or tensor.is_neg():
                self.refuse("computes with a view that conjugates or negates")
            storage = tensor.untyped_storage()
            known = self._buffers.get(storage._cdata)
            if known:
                return view_of(known[0], tensor)
            if tensor.device not in self.devices and tensor.numel():
                self.refuse(f"computes with a tensor on {tensor.device}")
            if any(map(self.free.divides, tensor.shape)):
                self.refuse("has a size that cannot be told from the number of tokens")
            size = storage.nbytes() // tensor.element_size()
            buffer = Buffer(Kind.WEIGHT, tensor.dtype, (size,), (1,), storage.data_ptr())
            buffer.skew = 0 if tensor.is_cpu else buffer.held % 16
            return self.assign(tensor, buffer)

    def assign(self, tensor: Tensor, buffer: Buffer) -> View:
        with torch._C.DisableTorchFunction():
            storage, buffer.device = tensor.untyped_storage(), tensor.device
            self._buffers[storage._cdata] = buffer, StorageWeakRef(storage)  # type: ignore[no-untyped-call]
            return view_of(buffer, tensor)

    def new(self, tensor: Tensor, kind: Kind = Kind.TEMPORARY, held: Any = None) -> View:
        """For a tensor that has a storage of its own."""
        with torch._C.DisableTorchFunction():
            shape, strides = tuple(tensor.shape), tensor.stride()
            if tensor.numel() and (tensor.storage_offset() or not is_dense(shape, strides)):
                self.refuse("makes a tensor with gaps")
            if kind is not Kind.CONSTANT and tensor.device not in self.devices:
                self.refuse(f"computes on {tensor.device}")
            return self.assign(tensor, Buffer(kind, tensor.dtype, shape, strides, held))

    def input(self, name: Hashable, tensor: Tensor) -> View:
        return self.new(tensor, Kind.INPUT, name)

    def views(self, tree: Any) -> Any:
        def change(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self.view(leaf)
            if isinstance(leaf, nn.Module):
                return weakref.ref(leaf)
            if leaf.form is None:
                self.refuse(DEPENDS)
            return leaf.form

        return mapped(change, (Tensor, nn.Module, Length), tree)

    def add(
        self,
        function: Any,
        arguments: Sequence[Any],
        named: dict[str, Any],
        results: Sequence[Tensor],
        changes: Sequence[Tensor] = (),
    ) -> None:
        """Records one call that has been made while paused. Its results must be fresh tensors."""
        arguments, named, changed = self.views((arguments, named, changes))
        node = Node(function, arguments, named, [self.new(each) for each in results], changed)
        if any(view.buffer in self.past.growing for view in node.reads):
            self.refuse(f"passes what grows with the context to {node.name}")
        self.nodes.append(node)

    def with_autocast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that is recorded whole, since a replay has autocast off."""
        kind, dtype = self.device.type, autocast_of(self.device)
        if dtype is None:
            return function

        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            with torch.autocast(kind, dtype, cache_enabled=False):
                return function(*arguments, **named)

        return call

    def finish(self, outputs: Sequence[View]) -> list[Node]:
        """The nodes that count."""
        if self.refusal:
            raise Unsupported(self.refusal)
        nodes = needed(self.nodes, outputs)
        written: set[Buffer] = set()
        for node in [*nodes, Node(None, outputs, {}, [])]:
            written.update(view.buffer for view in node.changes)
            for view in node.reads:
                if view.buffer in self.ignored or view.buffer in self.past.growing:
                    raise Unsupported("the model computes with its cache's length or contents")
                if view.buffer.kind is Kind.TEMPORARY and view.buffer not in written and view.numel:
                    raise Unsupported("the model calls a kernel that is not one of PyTorch's")
            written.update(view.buffer for view in node.results)
        return nodes

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if self.is_paused or self.refusal or _is_only_for_shapes(named):
            return function(*arguments, **named)
        if any(kind is not Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # the subclass's own operations then come here
        facts = operators.facts_of(function)
        if facts.is_composite:  # only inference mode lets these through
            with self:
                return function.decompose(*arguments, **named)
        if facts.is_view:
            result = function(*arguments, **named)
            if facts.cuts:
                self._shapes.check_cut(facts, arguments, result)
            return result
        result = function(*arguments, **named)
        try:
            self._record(function, facts, arguments, named, result)
        except Unsupported as reason:
            self.refuse(str(reason))
        except Exception as error:  # a fault of ours may cost speed, but not the call
            self.refuse(f"{UNFORESEEN} ({error!r})")
        return result

    def _record(
        self, function: Any, facts: operators.Facts, tensors: Any, named: Any, result: Any
    ) -> None:
        if facts.fault:
            raise Unsupported(facts.fault)
        if collectives.is_collective(function):
            collectives.record(self, function, tensors, named, result)
            return
        if function is aten.lift_fresh.default:
            self.new(result, Kind.CONSTANT, result.clone())
            return
        arguments, keywords = self.views(tensors), self.views(named)
        node = Node(function, arguments, keywords, [])
        if self.past.growing and any(view.buffer in self.past.growing for view in node.reads):
            self.past.follow(node, tensors, result)
            return
        if facts.name == "index" and any(v.dtype == torch.bool for v in node.reads[1:]):
            raise Unsupported(operators.VARYING_SHAPE)
        results = [*leaves(Tensor, result)]
        is_sized = self._mark_sizes(node, facts)
        if self.counted_on_host and any(v.buffer in self.counted_on_host for v in node.reads):
            self.nodes.append(inputs.off_the_host(self, node, results))
        elif facts.written:
            self._change(node, facts, tensors, named)
        elif not results:
            self._read_on_host(node, facts, result)
        elif facts.name in operators.EMPTY:
            self.new(result)
        elif (
            not is_sized
            and (facts.is_factory or all(v.buffer.kind is Kind.CONSTANT for v in node.reads))
            and not any(self.free.divides(n := r.numel()) or n > _MOST_CONSTANT for r in results)
        ):
            for each in results:
                self.new(each, Kind.CONSTANT, each.clone())
        elif not self._is_alias(results, node):
            node.results = [self.new(each) for each in results]
            self._shapes.check_sizes(node, facts)
            is_moved = facts.name == "_to_copy" and tensors[0].device != result.device
            self.nodes.append(self._transfer(node) if is_moved else node)

    def _transfer(self, node: Node) -> Node:
        """Each layer on a device is sent the same rotary embedding, which comes only once."""
        (source,), (result,) = node.reads, node.results
        if source.buffer.device not in self.devices:
            return node
        first = self._transfers.setdefault((source, result.buffer.device, result.dtype), result)
        changed = (view.buffer for each in self.nodes for view in each.changes)
        if first is result or not {source.buffer, first.buffer}.isdisjoint(changed):
            return Node(transfer, [source], {}, [result])
        return Node(aten.clone.default, [first], {}, [result])

    def _is_alias(self, results: list[Tensor], node: Node) -> bool:
        """Some operators give back an argument without saying so."""
        known = [each.untyped_storage()._cdata in self._buffers for each in results]
        if any(known) and not all(known):
            raise Unsupported(f"calls {node.name}, which returns some of its arguments")
        return all(known)

    def _mark_sizes(self, node: Node, facts: operators.Facts) -> bool:
        """Puts forms in place of the integers that follow the free size."""
        if not self.given and not (self.free.is_prime and facts.takes_sizes):
            return False
        found = []

        def change(number: Any, is_size: bool) -> Any:
            if type(number) is not int or (is_size and not self.free.divides(number)):
                return number
            form = Affine(number // self.free.value, 0) if is_size else self.given.get(number, 0)
            if form is None or (form and not self.free.is_prime):
                raise Unsupported(DEPENDS)
            found.append(form)
            return form or number

        node.arguments = [
            [change(n, self.free.is_prime) for n in each]
            if type(each) in (list, tuple)
            else change(each, False)
            for each in node.arguments
        ]
        return any(found)

    def _read_on_host(self, node: Node, facts: operators.Facts, value: Any) -> None:
        if facts.name.startswith("_assert"):
            return
        nodes = needed(self.nodes, node.reads, effects=False)
        kinds = {view.buffer.kind for each in (*nodes, node) for view in each.reads}
        if facts.name != "_local_scalar_dense" or Kind.WEIGHT in kinds:
            raise Unsupported(operators.HOST_READ)
        if kinds != {Kind.CONSTANT}:
            self.checks.append(Check(nodes, node.reads[0], value))

    def _change(self, node: Node, facts: operators.Facts, tensors: Any, named: Any) -> None:
        """An operation that replaces all of a temporary is recorded as one that makes a new one."""
        given = [tensors[i] if i < len(tensors) else named.get(name) for i, name in facts.written]
        targets = [*leaves(Tensor, given)]
        first = self.view(targets[0])
        if first.buffer in self.ignored:
            return
        is_own = first.buffer.kind in (Kind.TEMPORARY, Kind.CONSTANT)
        if facts.functional and is_own and first.covers:
            if facts.name == "copy_":
                node = Node(None, [node.arguments[1].expand(first.shape)], {}, [])
            node.function, node.results = facts.functional, [self._renew(targets[0])]
            self.nodes.append(node)
            return
        copies = {}
        for target in targets:
            if (old := self.view(target).buffer).kind is Kind.CONSTANT:
                copies[old] = self._renew(target).buffer
                self.nodes.append(Node(aten.clone.default, [old.whole], {}, [copies[old].whole]))
        arguments, named = mapped(
            lambda view: view._replace(buffer=copies.get(view.buffer, view.buffer)),
            View,
            (node.arguments, node.named),
        )
        self.nodes.append(Node(node.function, arguments, named, [], self.views(targets)))

    def _renew(self, tensor: Tensor) -> View:
        return self.assign(tensor, Buffer(Kind.TEMPORARY, *self.view(tensor).buffer.whole[1:4]))
