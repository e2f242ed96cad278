"""A decoder layer's record for training: how it is made, and how it is called.

It comes from a run of the layer's own forward and backward on a prime number of tokens, as a
prompt's does. Attention, recurrences and the cache's update are called again in each replay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from fewbits._record import chain, plans
from fewbits._record.checkpoints import Checkpoint
from fewbits._record.graph import Unsupported, leaves, view_of
from fewbits._record.joint import Call, JointRecorder, Made, Passed
from fewbits._record.lengths import FreeSize
from fewbits._record.relocatable import RelocatableSnapshot
from fewbits._record.snapshot import Snapshot
from fewbits._record.tracer import Tracer
from fewbits.hf._generation import records
from fewbits.hf._generation.doors import Doors
from fewbits.hf._training import attention, mixing, recurrent
from fewbits.hf._training.arguments import ROUTERS, Arguments, Opaque, Path, collected, outcome
from fewbits.hf._training.formulas import autocast_as, generator_of
from fewbits.torch import _mixing
from fewbits.torch._functions import autocast_dtype

CHANGES = "it changes something in Python as it runs, which a replay would leave out"

_requires_grad = operator.attrgetter("requires_grad")


class Untrusted(Exception):
    """Code from outside the known packages was about to run."""


@dataclasses.dataclass(eq=False)
class Record:
    """With neither a refusal nor a plan, it says that the layer's code has no effects."""

    key: Hashable
    free: FreeSize
    snapshot: Snapshot
    refusal: str | None = None
    plan: Any = None
    calls: Sequence[Call] = ()
    paths: Sequence[Path] = ()  # of the arguments that it takes
    inputs: Sequence[int] = ()  # which of those get a gradient
    handed: Sequence[int] = ()  # which of them, and then of `trained`, a call may be given
    skeleton: Any = None
    is_random: bool = False
    # Of the snapshot's tensors: which require a gradient, are the plan's weights, and are trained.
    flags: Sequence[bool] = ()
    weights: Sequence[int] = ()
    trained: Sequence[int] = ()
    hooks: Sequence[Any] = ()  # the tables of backward hooks, which a snapshot does not watch

    def tensors(self) -> list[Tensor] | None:
        """None if it is stale."""
        if not self.snapshot.holds() or any(map(weakref.ref.__call__, self.hooks)):
            return None
        tensors = self.snapshot.tensors()
        return tensors if not self.plan or _flags_of(tensors) == self.flags else None

    def check(self, arguments: Arguments) -> None:
        if not (self.free.admits(arguments.size) and arguments.size <= self.plan.most_tokens):
            raise Unsupported("its record does not serve this number of tokens")
        for call in self.calls:
            if call.function is _update_cache:
                cache, _, _, *index = call.arguments
                if arguments.leaves[self.paths[cache.place]].get_seq_length(*index[:1]):
                    raise Unsupported("it continues a cache")


def _at(tree: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, tree)


def _flags_of(tensors: Sequence[Tensor]) -> list[bool]:
    with torch._C.DisableTorchFunction():
        return [*map(_requires_grad, tensors)]


class Recorded:
    """A record with its layer's tensors, to run a call and to recompute it."""

    def __init__(self, record: Record, tensors: Sequence[Tensor], size: int) -> None:
        self._record, self._size = record, size
        self._weights = [tensors[i] for i in record.weights]
        self.trained = [tensors[i] for i in record.trained]

    @property
    def takes_tokens_apart(self) -> bool:
        """Whether it makes one tensor, of which each token's part depends on no other token."""
        (last, *others), plan = self._record.calls, self._record.plan
        return not others and type(last.arguments[0]) is Made and plan.takes_tokens_apart

    def __call__(
        self, own: Callable[..., Any], layer: Any, *tree: Any, is_checkpointed: bool = False
    ) -> Any:
        """If it `is_checkpointed`, it must be given no cache."""
        given = [_at(tree, path) for path in self._record.paths]
        forward = functools.partial(own, layer)
        result, added, routers = self.run(forward, given, is_checkpointed)
        for path, entries in added.items():
            _at(tree, path).update(entries)
        collected().get(ROUTERS, []).extend(routers)
        return result

    def run(
        self,
        forward: Callable[..., Any],
        given: Sequence[Any],
        is_checkpointed: bool = False,
    ) -> Any:
        record, places, rest = self._record, self._record.inputs, dict(enumerate(given))
        for place, each in enumerate(given):
            # A cache would be updated twice, and it holds the graph that would hold it.
            if place in places or type(each) is transformers.DynamicCache:
                rest[place] = None
            elif type(each) is Tensor and each.requires_grad:
                rest[place] = each.detach()
        device, generator = record.plan.device, generator_of(record.plan.device)
        autocast = autocast_dtype(record.plan.no_link)
        draws = generator.get_state() if record.is_random else None

        @contextlib.contextmanager
        def as_before() -> Iterator[None]:
            now = None if draws is None else generator.get_state()
            try:
                if draws is not None:
                    generator.set_state(draws)
                with autocast_as(device.type, autocast):
                    yield
            finally:
                if now is not None:
                    generator.set_state(now)

        def again(*inputs: Tensor) -> list[Tensor]:
            filled = rest | dict(zip(places, inputs, strict=True))
            with as_before():
                return [*leaves(Tensor, outcome(forward, record.skeleton, [*filled.values()]))]

        run = chain.Run(record.plan, self._size, self._weights, self.trained, again)
        if not is_checkpointed:
            return run(record.calls, given, [given[place] for place in places])
        # As PyTorch does, it saves positional tensors through autograd, which notices an edit.
        held = [*places] + [
            place
            for place, each in rest.items()
            if type(each) is Tensor and record.paths[place][0] == 0
        ]
        others = [None if place in held else each for place, each in rest.items()]
        own = Checkpoint(record.calls, others, held, len(places), record.handed, as_before)
        return own(run, given)


class Observation:
    """Of a layer on stand-ins for a call's arguments. The caller holds the records' lock."""

    def __init__(self, own: Any, layer: Any, arguments: Arguments, size: int, tiled: Any) -> None:
        """`tiled(mlp, *its arguments)`, if given, is called in each replay for the layer's MLP."""
        self._tiled = tiled
        self._layer, self._forward = layer, functools.partial(own, layer)
        self._arguments, self._size, self._skeleton = arguments, size, arguments.skeleton()
        self._parameters = [*filter(_requires_grad, layer.parameters())]
        given = enumerate(arguments.leaves.values())
        self._places = [i for i, each in given if getattr(each, "requires_grad", False)]
        self.tracer = records.new_tracer()

    def _watch(self, trusted: Tracer | None) -> JointRecorder:
        layer, tracer = self._layer, self.tracer
        before = Snapshot(layer, trusted or tracer)
        given = self._arguments.stand_ins(self._size)
        recorder = JointRecorder(FreeSize(self._size, True), self._arguments.device, layer, given)
        for each in given:
            if type(each) is Opaque and each.is_cache:
                vars(each)["update"] = functools.partial(recorder.call, _update_cache, each)

        def met_foreign() -> None:
            if trusted is None and not recorder.is_backward:
                raise Untrusted
            if trusted is None or not tracer.foreign <= trusted.foreign:
                raise Unsupported("it runs code that could not be watched, as in a backward pass")

        tracer.on_foreign = met_foreign
        with _Doors(recorder) as doors:
            doors.open_all(layer)
            if self._tiled:
                door = functools.partial(recorder.call, self._tiled, layer.mlp)
                doors.swap(vars(layer.mlp), "forward", door)
            trained = [given[i] for i in self._places] + self._parameters
            try:
                with tracer.tracing(), recorder.observing():
                    recorder.conclude(outcome(self._forward, self._skeleton, given), trained)
            except records.FAILURES:
                if not recorder.refusal:  # which would be why the stand-ins did not fit
                    raise
        if recorder.refusal or tracer.effect or not before.holds():
            raise Unsupported(recorder.refusal or tracer.effect or CHANGES)
        return recorder

    def record(self, key: Hashable, trusted: Tracer | None) -> Record:
        arguments, generator = self._arguments, generator_of(self._arguments.device)
        draws, recorder = generator.get_state(), self._watch(trusted)
        stages = recorder.staged()
        record = Record(
            key, FreeSize(self._size, True), RelocatableSnapshot(self._layer, self.tracer)
        )
        record.free.least, record.free.most = recorder.free.least, recorder.free.most
        record.calls, record.paths = recorder.calls, [*arguments.leaves]
        record.skeleton, tensors = self._skeleton, record.snapshot.tensors()
        record.is_random = not torch.equal(draws, generator.get_state())
        record.hooks = [
            weakref.ref(table)
            for each in [*self._layer.modules()][1:]
            for table in (each._backward_hooks, each._backward_pre_hooks)
        ]
        record.flags, places = _flags_of(tensors), {id(x): i for i, x in enumerate(tensors)}
        record.inputs, used, record.handed = self._keep_used(recorder)
        record.trained = [places[id(each)] for each in used]
        own, buffers = {places[id(each)] for each in self._parameters}, plans.weights_of(stages)
        with torch._C.DisableTorchFunction():
            holders = {x.untyped_storage().data_ptr(): i for i, x in enumerate(tensors)}
            record.weights = [holders.get(buffer.held, -1) for buffer in buffers]
            if any(i < 0 or (record.flags[i] and i not in own) for i in record.weights):
                raise Unsupported("it computes with a tensor that is not its own")
            views = [*map(view_of, buffers, (tensors[i] for i in record.weights))]
        is_recomputed = bool(getattr(self._layer, "gradient_checkpointing", False))
        record.plan = plans.plan_for(stages, views, self._size, arguments.device, is_recomputed)
        if not record.plan.has_run:
            self._try(record, tensors)
            record.plan.has_run = True
        return record

    def _keep_used(self, recorder: JointRecorder) -> tuple[list[int], list[Tensor], list[int]]:
        """The places of the arguments, and the parameters, that have a gradient or may get one
        from a call that is made again. Autograd must not be led into the graph of any other.
        Last, which of them all are of the second kind."""
        stored = [call[1:] for call in recorder.calls]
        modules = [ref() for ref in leaves(weakref.ref, stored)]
        handed = {id(each) for module in modules for each in module._parameters.values()}
        handed.update(map(id, self._layer.mlp.parameters() if self._tiled else ()))
        passed = {each.place for each in leaves(Passed, stored)}
        first, kept, seconds = recorder.stages[0], list[Any](), list[int]()
        for each, view in zip([*self._places, *self._parameters], first.grad_inputs, strict=True):
            if each in passed if type(each) is int else id(each) in handed:
                seconds.append(len(kept))
            elif not view:
                continue
            kept.append((each, view))
        first.grad_inputs = [view for _, view in kept]
        places = [each for each, _ in kept if type(each) is int]
        return places, [each for each, _ in kept[len(places) :]], seconds

    def _try(self, record: Record, tensors: Sequence[Tensor]) -> None:
        """At another size, so that what would fail in a step fails now."""
        size = self._size + record.free.admits(self._size + 1)
        given = self._arguments.stand_ins(size)
        found = Recorded(record, tensors, size).run(self._forward, given)
        inputs = [given[i] for i in self._places] + self._parameters
        if outputs := [*filter(_requires_grad, leaves(Tensor, found))]:
            seeds = [*map(torch.zeros_like, outputs)]
            torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


class _Doors(Doors):
    """Where generation has a kernel, training makes the model's own call again."""

    def open(self, table: Any, name: Any, plain: Any, door: Callable[..., Any]) -> None:
        if name == "get_interface":
            super().open(table, name, plain, _attention)
        elif table is vars(_mixing):
            super().open(table, name, plain, getattr(mixing, name))
        elif str(table.get("__name__")).startswith("transformers.models."):
            super().open(table, name, plain, functools.partial(_marked, name))


def _real(named: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in named.items() if type(each) is not Opaque}


def _attention(recorder: JointRecorder, find: Any, *choice: Any) -> Any:
    def attend(*arguments: Any, **named: Any) -> Any:
        with attention.choosing_kernels(next(iter(arguments[1:]), None)):
            return find(*choice)(*arguments, **_real(named))

    return functools.partial(recorder.call, attend)


def _marked(name: str, recorder: JointRecorder, plain: Any, *given: Any, **named: Any) -> Any:
    def call(packing: Any, *given: Any, **named: Any) -> Any:
        with recurrent.serving(packing and recurrent.Packing(**_real(packing))):
            result = plain(*given, **_real(named))
        # As our kernel lays it, whichever function has made it.
        return result.mT.contiguous().mT if name == recurrent.CONVOLUTION else result

    packing = recurrent.present_packing()
    return recorder.call(call, packing and packing._asdict(), *given, **named)


def _update_cache(cache: Any, keys: Tensor, values: Tensor, *rest: Any, **named: Any) -> Any:
    return (keys, values) if type(cache) is Opaque else cache.update(keys, values, *rest, **named)
