"""Records a forward and then autograd's own backward pass over it, in stages.

Some calls, such as attention, choose their kernels anew each time. They are left out of the record,
and made again under autograd in each replay. The stages are what lies between them.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fewbits._record import derivatives, norms, operators
from fewbits._record.collectives import is_collective
from fewbits._record.graph import Kind, Node, Unsupported, View, is_random, leaves, mapped
from fewbits._record.lengths import DEPENDS, FreeSize, Length
from fewbits._record.recorder import Recorder
from fewbits._record.shapes import Shapes
from fewbits.torch._functions import autocast_dtype

OUT_OF_ORDER = "has a backward pass that is out of order"

_PRODUCTS = Tensor.mul, Tensor.__mul__, torch.mul
_CLAMPS = Tensor.clamp, torch.clamp
_CHANGES = "changes a weight, a buffer or an argument in place"
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
# Each axis of their result is one of an operand's.
_WITH_GIVEN_AXES = ("bmm", "baddbmm", "searchsorted", "sort_rows", "sum_rows")


class Passed(NamedTuple):
    """One of the forward's own arguments, which is handed on as it came."""

    place: int


class Made(NamedTuple):
    """One of a stage's outputs."""

    place: int


class Call(NamedTuple):
    """What follows a stage. Its arguments hold no tensor, but Passed, Made and Affine."""

    function: Callable[..., Any] | None  # None where the forward returns
    arguments: Any
    named: dict[str, Any]


class Stage:
    """`grad_*` has None where there is no gradient."""

    def __init__(self, inputs: Sequence[View | None]) -> None:
        self.inputs = list(inputs)  # the results of the call before, or the forward's arguments
        self.forward: list[Node] = []
        self.outputs: list[View] = []
        self.grad_outputs: list[View | None] = []
        self.backward: list[Node] = []
        self.grad_inputs: list[View | None] = []  # in the first stage, of all that is trained


class JointRecorder(Recorder):
    def __init__(
        self, free: FreeSize, device: torch.device, layer: nn.Module, given: Sequence[Any]
    ) -> None:
        """`given` has the forward's arguments, as a flat list."""
        super().__init__(free, device, {id(m): n or "the layer" for n, m in layer.named_modules()})
        own = (
            x
            for x in (*layer.parameters(), *layer.buffers())
            if not hasattr(x, "__tensor_flatten__")
        )
        self._lasting = {x.untyped_storage().data_ptr() for x in own if x.numel()}
        self._shapes, self.is_backward = _Shapes(self), False
        self._given = {id(each): Passed(place) for place, each in enumerate(given)}
        self.stages = [Stage([self._take(each) for each in given])]
        self.calls: list[Call] = []
        self._link = torch.zeros(0, device=device, requires_grad=True)
        self._first_link, self._autocast = self._link, autocast_dtype(self._link)
        self._lists = [self.stages[0].forward]  # of nodes, in the order in which they ran
        self._places: list[int] = []  # in `nodes`, where each of those ends

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        try:
            with super().observing(), _Functions(self):
                yield
        finally:
            torch.clear_autocast_cache()

    def _take(self, value: Any) -> View | None:
        return self.input(None, value) if isinstance(value, Tensor) else None

    def _turn(self, nodes: list[Node]) -> None:
        self._places.append(len(self.nodes))
        self._lists.append(nodes)

    def _close(self, function: Any, arguments: Any, named: dict[str, Any]) -> list[Tensor]:
        """Ends a stage, and gives its outputs."""
        tensors: list[Tensor] = []

        def stored(leaf: Any) -> Any:
            if type(leaf) in (tuple, list, dict):
                pairs = leaf.items() if type(leaf) is dict else enumerate(leaf)
                found = {key: stored(each) for key, each in pairs}
                return found if type(leaf) is dict else type(leaf)(found.values())
            if id(leaf) in self._given and (function or not isinstance(leaf, Tensor)):
                return self._given[id(leaf)]
            if isinstance(leaf, Tensor):
                tensors.append(leaf)
                return Made(len(tensors) - 1)
            if not isinstance(leaf, (*_PLAIN, nn.Module, Length)):
                self.refuse(f"hands on a {type(leaf).__name__}")
            return self.views(leaf)

        self.calls.append(Call(function, *stored((arguments, named))))
        self.stages[-1].outputs = self.views(tensors)
        return tensors

    def call(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Makes a call that each replay makes again."""
        if self.is_backward or not torch.is_grad_enabled():
            self.refuse("attends outside of autograd")
        elif autocast_dtype(self._link) != self._autocast:
            self.refuse("attends under an autocast of its own")
        given, options = mapped(lambda length: length.value, Length, (arguments, named))
        tensors, self.is_paused = self._close(function, arguments, named), True
        try:  # it is not recorded, but still kept from doing harm
            with torch._C.DisableTorchFunction(), torch.no_grad():
                result = mapped(Tensor.clone, Tensor, function(*given, **options))
        finally:
            self.is_paused = False
        with self.paused():
            self._link, *results = _Cut.apply(  # type: ignore[no-untyped-call]
                self, [*leaves(Tensor, result)], self._link, *tensors
            )
        self.stages.append(Stage([*map(self._take, results)]))
        self._turn(self.stages[-1].forward)
        return mapped(lambda _: results.pop(0), Tensor, result)

    def conclude(self, result: Any, trained: Sequence[Tensor]) -> None:
        """Takes what the forward has returned, and records the gradients of `trained`."""
        outputs = self._close(None, result, {})
        if self.refusal:
            return
        self.is_backward, last = True, self.stages[-1]
        given = self.gradients_for(last, outputs)
        self._turn(last.backward)
        roots = [(y, g) for y, g in zip(outputs, given, strict=True) if g is not None]
        roots.append((self._link, self._link.detach()))
        # Not by torch.autograd.grad, which would hide Lengths from a backward that is in Python.
        with torch.autograd.set_multithreading_enabled(False), torch._C._DisableAutocast():
            *found, _ = torch.autograd.graph._engine_run_backward(
                *zip(*roots, strict=True), False, False, (*trained, self._first_link), True, False
            )
        owned: set[Any] = set()
        for gradient in found:  # each may become a `.grad`, and so needs memory of its own
            view = None if gradient is None else self.view(gradient)
            if view and (view.buffer in owned or view.buffer.kind is not Kind.TEMPORARY):
                view = self.view(gradient.clone())
            owned.add(view and view.buffer)
            self.stages[0].grad_inputs.append(view)

    def gradients_for(self, stage: Stage, outputs: Sequence[Tensor]) -> list[Tensor | None]:
        with self.paused():
            found = [torch.zeros_like(each) if each.requires_grad else None for each in outputs]
        stage.grad_outputs = [*map(self._take, found)]
        return found

    def cross(self, index: int, outputs: Sequence[Tensor], gradients: Sequence[Any]) -> Any:
        """The backward pass has come to the call that follows a stage."""
        if self._lists[-1] is not self.stages[index + 1].backward:
            self.refuse(OUT_OF_ORDER)
        self.stages[index + 1].grad_inputs = self.views(list(gradients))
        self._turn(self.stages[index].backward)
        return self.gradients_for(self.stages[index], outputs)

    def staged(self) -> list[Stage]:
        """With the nodes that count."""
        ends = [view for stage in self.stages for view in stage.outputs + stage.grad_inputs if view]
        kept = set(self.finish(ends))
        if self.checks:
            raise Unsupported(f"the layer {operators.HOST_READ}")
        if any(is_random(node.function) and node not in kept for node in self.nodes):
            raise Unsupported("the layer draws random numbers that it does not use")
        bounds = zip([0, *self._places], [*self._places, len(self.nodes)], strict=True)
        for nodes, (start, stop) in zip(self._lists, bounds, strict=True):
            nodes += [node for node in self.nodes[start:stop] if node in kept]
        return self.stages

    def view(self, tensor: Tensor) -> View:
        with torch._C.DisableTorchFunction():
            if tensor.is_conj() or tensor.is_neg():  # a flag, which a View does not have
                self.refuse("computes with complex numbers")
        return super().view(tensor)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if (spared := self._spared(function, arguments, named or {})) is not None:
                return spared
            restated = derivatives.RESTATED.get(function) if self.is_backward else None
            if restated and self.is_recording and not types:
                with self:
                    if (result := restated(self.free, *arguments, **(named or {}))) is not None:
                        return result
            return super().__torch_dispatch__(function, types, arguments, named)

    def _spared(self, function: Any, arguments: Any, named: Any) -> Any:
        """What the operation must not change, if anything, since this run is not the user's."""
        facts = operators.facts_of(function)
        # The schema of a batch norm does not say that it writes.
        if is_collective(function) or "batch_norm" in facts.name:
            self.refuse(
                "communicates with other processes" if is_collective(function) else _CHANGES
            )
            raise Unsupported(self.refusal)
        targets = [arguments[i] if i < len(arguments) else named.get(n) for i, n in facts.written]
        for target in leaves(Tensor, () if facts.is_view else targets):
            is_lasting = hasattr(target, "__tensor_flatten__")
            is_lasting = is_lasting or target.untyped_storage().data_ptr() in self._lasting
            kind = self.view(target).buffer.kind if self.is_recording and not is_lasting else None
            if is_lasting or kind in (Kind.WEIGHT, Kind.INPUT):
                self.refuse(_CHANGES)
                return target
        return None

    def _record(
        self, function: Any, facts: operators.Facts, tensors: Any, named: Any, result: Any
    ) -> None:
        scalars = [each for each in (*tensors, *named.values()) if type(each) is int]
        if self.is_backward and any(self.free.divides(n) and n not in self.given for n in scalars):
            raise Unsupported(DEPENDS)
        if not is_random(function):
            super()._record(function, facts, tensors, named, result)
        elif self.is_backward or named.get("generator"):
            raise Unsupported("draws random numbers in its own way")
        elif facts.written:
            super()._record(function, facts._replace(fault=None), tensors, named, result)
        else:  # it is never a constant
            node = Node(function, self.views(tensors), self.views(named), [])
            self._mark_sizes(node, facts)
            node.results = [self.new(each) for each in leaves(Tensor, result)]
            self.nodes.append(node)


class _Cut(torch.autograd.Function):
    """Stands in for a call. Each is linked to the last, so that all are reached, and in order."""

    @staticmethod
    def forward(
        context: Any, recorder: JointRecorder, results: list[Tensor], link: Tensor, *outputs: Tensor
    ) -> Any:
        context.facts = weakref.ref(recorder), len(recorder.stages) - 1, outputs
        context.set_materialize_grads(False)
        return link.clone(), *results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        recorder, index, outputs = context.facts
        return None, None, gradients[0], *recorder().cross(index, outputs, gradients[1:])


class _Shapes(Shapes):
    """The backward pass only mirrors the views and the shapes that were checked in the forward."""

    _recorder: JointRecorder

    def check_cut(self, facts: operators.Facts, arguments: Any, result: Any) -> None:
        if not self._recorder.is_backward:
            super().check_cut(facts, arguments, result)

    def check_sizes(self, node: Node, facts: operators.Facts) -> None:
        if not self._recorder.is_backward and facts.name not in _WITH_GIVEN_AXES:
            super().check_sizes(node, facts)


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: JointRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def _eps_of(self, x: Any, factor: Any = None) -> float | None:
        if not (type(x) is type(factor) is Tensor and x.dtype == factor.dtype == torch.float32):
            return None
        if self._recorder.is_backward or not norms.is_differentiated_through(factor, x):
            return None
        return norms.eps_of(self._recorder.nodes, *self._recorder.views((x, factor)))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if self._recorder.is_recording:
            if function is functional.scaled_dot_product_attention:
                return self._recorder.call(function, *arguments, **(named or {}))
            if function is functional.dropout:
                function = _dropout
            if function in _CLAMPS and type(next(iter(arguments), None)) is Tensor:
                function = derivatives.clamp
            if function in _PRODUCTS and not named and (eps := self._eps_of(*arguments)):
                return norms.Norm.apply(arguments[0], eps)  # type: ignore[no-untyped-call]
        return function(*arguments, **(named or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """With the same draws. Only its mask need be saved, as bytes."""
    if inplace or not (training and 0 < p < 1 and input.is_contiguous()):
        return functional.dropout(input, p, training, inplace)
    return input * torch.native_dropout(input.detach(), p, True)[1] * (1 / (1 - p))
