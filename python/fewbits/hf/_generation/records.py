"""One model's records, and how one is made from a call."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits._errors import BackendError
from fewbits._record.graph import UNFORESEEN, Kind, Node, Unsupported, View
from fewbits._record.lengths import FreeSize
from fewbits._record.recorder import Recorder
from fewbits._record.replay import Checks, autocast_of
from fewbits._record.schedule import Schedule
from fewbits._record.snapshot import Snapshot
from fewbits._record.tracer import Tracer
from fewbits.hf._generation.doors import Doors
from fewbits.hf._inspection import has_global_hooks, only_moves_tensors

# Their code has no effect outside the model, and tells a snapshot by name what it reads.
_KNOWN = ("transformers", "peft", "kernels", "trl", "accelerate", "huggingface_hub", "bitsandbytes")
_KNOWN += ("diffusers",)  # type: ignore[assignment]
# What a model may raise for a call that the user did not make.
FAILURES = (Unsupported, BackendError, RuntimeError, ValueError, IndexError, TypeError)
SHARDED = "the model is sharded over processes"
_MOST_RECORDS = 8  # of each kind
# For finding and making records, since doors are the whole process's. Also for capturing a graph
# and for choosing tokens, since PyTorch lets nobody draw random numbers during a capture.
LOCK = threading.RLock()


@dataclasses.dataclass(eq=False)
class Record:
    """It holds for calls with its key and a size that `free` admits, while its snapshot does."""

    key: Hashable
    free: FreeSize
    snapshot: Snapshot
    checks: Checks
    refusal: str | None = None  # then it says only that such calls cannot be replayed
    is_stock: bool = False  # whether only the code of known packages ran
    schedule: Any = None
    returns: Any = None  # the class of the forward's result, and its field for the cache
    idle: list[Any] = dataclasses.field(default_factory=list)  # buffers that no call is using

    # By their rows, those of the steps that check drafts. They hold for as long as this one does.
    verifiers: dict[int, Record] = dataclasses.field(default_factory=dict)

    def take(self) -> Any:
        with LOCK:
            return self.idle.pop() if self.idle else None


class Shelf:
    """The latest few records, so that switching an adapter off and on costs nothing."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.tracer = new_tracer()  # what ran when a record could not yet be trusted
        self.had_effects = False

    def current(self, key: Hashable) -> Iterator[Record]:
        return (each for each in self.records[::-1] if each.key == key and each.snapshot.holds())

    def latest(self) -> Record | None:
        """That holds, for a call of any kind."""
        return next((each for each in self.records[::-1] if each.snapshot.holds()), None)

    def put(self, record: Record) -> Record:
        self.records = [each for each in self.records if each is not record][1 - _MOST_RECORDS :]
        self.records.append(record)
        return record


class Records:
    """It never refers to its model, or to the model's memory."""

    def __init__(self) -> None:
        self.prompts, self.steps, self.forwards = Shelf(), Shelf(), Shelf()
        self.fixed = Shelf()  # steps on a cache of fixed size
        self.misses = 0  # calls of forward in a row that found no record


_records: weakref.WeakKeyDictionary[nn.Module, Records] = weakref.WeakKeyDictionary()


def of(model: nn.Module) -> Records:
    return _records.setdefault(model, Records())


def new_tracer() -> Tracer:
    return Tracer(_KNOWN)


def signature(value: Any) -> Any:
    """Of an argument, for a key. A record refuses to compute with what this leaves out."""
    if isinstance(value, (bool, int, float, str, type(None))):
        return value
    if type(value) is dict:
        return tuple((name, signature(each)) for name, each in value.items())
    return type(value)


def modes_of(device: torch.device) -> Hashable:
    return device, autocast_of(device)


def check_model(model: Any, may_be_split: bool = False) -> None:
    """What is known to be out of reach, and so is not even observed."""
    if has_global_hooks():
        raise Unsupported("a hook is registered on all modules")
    for name, module in model.named_modules():
        own, label = vars(module), name or "the model"
        if "_hf_hook" in own and not only_moves_tensors(own["_hf_hook"]):
            raise Unsupported(f"{label} is offloaded by accelerate")
        if own.get("_compiled_call_impl") or hasattr(module.forward, "_torchdynamo_orig_callable"):
            raise Unsupported(f"{label} is compiled")
        if getattr(own.get("config"), "_attn_implementation", None) == "flex_attention":
            raise Unsupported(f"{label} has flex attention, which is compiled")
    devices = devices_of(model)
    if len(devices) > 1 and not (may_be_split and not model.config.is_encoder_decoder):
        raise Unsupported(f"the model is spread over {', '.join(sorted(map(str, devices)))}")


def devices_of(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


def is_sharded(model: Any) -> bool:
    """Over processes, each of which must then run the forward just as often as the others."""
    has_mesh = getattr(model, "_device_mesh", None) is not None
    return has_mesh or any(hasattr(each, "device_mesh") for each in model.parameters())


def _has_notes(module: object) -> bool:
    """`generate` leaves things on these that their forward does not read."""
    return isinstance(module, transformers.PreTrainedModel)


def refusal(model: Any, key: Hashable, tracer: Tracer, reason: str) -> Record:
    """For as long as the same code would run, whatever the values that it reads."""
    free = FreeSize(1, False)
    snapshot = Snapshot(model, tracer, only_structure=True)
    return Record(key, free, snapshot, Checks([], free), reason)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A record is many small objects, and Python's passes over them take a quarter of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Observation:
    """Watches one call of a model, which it never changes. The caller holds LOCK."""

    def __init__(
        self, model: Any, shelf: Shelf, free: FreeSize, device: torch.device, called: Any = None
    ) -> None:
        """`called` is the module that runs, if `model` only holds what is to be watched."""
        self._model, self._shelf, self._tracer = model, shelf, new_tracer()
        names = {
            id(module): name
            for name, module in (model if called is None else called).named_modules()
        }
        self.recorder = Recorder(free, device, names)
        self.recorder.may_communicate = is_sharded(model)
        self.doors = Doors(self.recorder)
        self._before: Snapshot | None = None

    @without_collections()
    def run(self, call: Callable[[], list[Tensor]]) -> None:
        """`call` gives the record's outputs. Doors that the caller has opened close afterwards."""
        recorder, tracer = self.recorder, self._tracer

        def met_foreign() -> None:
            if recorder.is_paused:
                recorder.refuse("runs a patch inside a function that has a kernel")

        tracer.on_foreign = met_foreign
        with contextlib.suppress(Unsupported):
            self._before = Snapshot(self._model, self._shelf.tracer)
        with self.doors:
            self.doors.open_all(self._model)
            with tracer.tracing(), recorder.observing():
                self._outputs = recorder.views(call())

    @without_collections()
    def conclude(
        self, key: Hashable, plan: Callable[..., Any] = Schedule.fused, given: Sequence[Tensor] = ()
    ) -> Record | None:
        """None if it must be seen once more, since code ran whose effects were not yet watched.

        `given` are tensors that the caller keeps track of, in place of the snapshot.
        """
        model, shelf, tracer, recorder = self._model, self._shelf, self._tracer, self.recorder
        is_new = not tracer.foreign <= shelf.tracer.foreign
        has_effects = self._before is not None and not self._before.holds()
        had_effects, shelf.had_effects, shelf.tracer = shelf.had_effects, False, new_tracer()
        checks = Checks([], recorder.free)
        try:
            checks = Checks(recorder.checks, recorder.free)
            if tracer.effect:
                raise Unsupported(tracer.effect)
            snapshot = Snapshot(model, tracer, _has_notes)
            if not recorder.refusal and (is_new or (has_effects and not had_effects)):
                shelf.tracer, shelf.had_effects = tracer, has_effects
                return None
            if has_effects:
                raise Unsupported(recorder.refusal or _changed_state(tracer))
        except Unsupported as reason:
            record = refusal(model, key, tracer, str(reason))
            record.free, record.checks = recorder.free, checks
            return record
        record = Record(key, recorder.free, snapshot, checks, is_stock=not tracer.foreign)
        try:
            nodes = recorder.finish(self._outputs)
            _require_watched(nodes, [*snapshot.tensors(), *given])
            record.schedule = plan(nodes, self._outputs, recorder.free, recorder.device)
        except Unsupported as reason:
            record.refusal = str(reason)
        except Exception as error:  # a fault of ours may cost speed, but not the call
            record.refusal = f"the model {UNFORESEEN} ({error!r})"
        return record


def _changed_state(tracer: Tracer) -> str:
    names = ", ".join(sorted({code.co_name for code in tracer.foreign})) or "its forward"
    return f"{names} changes something in Python as it runs, which a replay would leave out"


def _require_watched(nodes: list[Node], tensors: Sequence[Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        known = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    views: Iterator[View] = (view for node in nodes for view in node.reads)
    if any(v.buffer.kind is Kind.WEIGHT and v.numel and v.buffer.held not in known for v in views):
        raise Unsupported("the model computes with a tensor that is not its own")


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Around a call that the user did not make: attributes and random numbers are put back."""
    if is_sharded(model):
        raise Unsupported(SHARDED)
    tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
    copies, device = [dict(table) for table in tables], next(model.parameters()).device
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")), torch.no_grad():
            yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            for name in table.keys() - copy.keys():
                del table[name]
            table.update(copy)
