"""The forward of transformers' continuous batching, from a record. All else stays transformers'.

A batch is one row of tokens, so a record serves any number of them, as a prompt's does. It is cut
where the model picks the tokens that get logits, since those are another number.
"""

from __future__ import annotations

import dataclasses
import threading
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fewbits._record.graph import Kind, Node, Unsupported, View, leaves
from fewbits._record.inputs import MASK
from fewbits._record.lengths import FreeSize
from fewbits._record.replay import Replay, backend_of, bytes_of
from fewbits._record.schedule import Schedule
from fewbits.hf._generation import managers, pages, records
from fewbits.hf._generation.any_length import MOST_BYTES, TOO_LONG, AnyLength
from fewbits.hf._generation.records import LOCK, Observation, Record, Shelf
from fewbits.hf._generation.run import NO_MEMORY, OUT_OF_MEMORY, capture_if_due, held_by

_KEPT = "logits_to_keep"
_INPUTS = ("input_ids", "position_ids")
_MOST_KEPT_BYTES, _MOST_KEPT = 256 << 20, 128  # of the replays that wait for their size to return
_MOST_MISSES, _PERIOD = 8, 1024  # a model that keeps changing is recorded so often in so many steps
_MOST_UNCHECKED = 64  # steps, for a model that another thread changes without a pause

_shelves: weakref.WeakKeyDictionary[Any, Shelf] = weakref.WeakKeyDictionary()  # by model


class _Thread(threading.local):
    was_paused = False


_thread = _Thread()


def note_pause() -> None:
    """On a manager's thread. Its user may change the model meanwhile."""
    _thread.was_paused = True


class _Halves(NamedTuple):
    body: Schedule
    head: Schedule | None  # without one, the body gives every token's logits


def _cut(nodes: list[Node], outputs: Sequence[View], free: FreeSize, device: Any) -> _Halves:
    def picks(node: Node) -> bool:
        return any(v.buffer.kind is Kind.INPUT and v.buffer.held == _KEPT for v in node.reads)

    if not any(map(picks, nodes)):
        return _Halves(Schedule.fused(nodes, outputs, free, device), None)
    at = [*map(picks, nodes)].index(True)
    node, head = nodes[at], nodes[at + 1 :]
    own = {view.buffer for each in nodes[at:] for view in each.results}
    others = {v.buffer for v in [*outputs, *(v for each in head for v in each.reads)]} - own
    is_usual = node.name == "index" and [x is None for x in node.arguments[1]] == [True, False]
    is_usual = is_usual and node.results[0].is_contiguous
    if not is_usual or any(each.kind in (Kind.TEMPORARY, Kind.INPUT) for each in others):
        raise Unsupported("the model picks the tokens for its logits in its own way")
    picked = node.results[0].buffer
    picked.kind, picked.held = Kind.INPUT, _KEPT
    body = Schedule.fused(nodes[:at], node.reads[:1], free, device)
    return _Halves(body, Schedule.fused(head, outputs, free, device))


class _Batch(AnyLength):
    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        if given["block_table"] is not None:
            raise Unsupported("FlashAttention reads its pages")
        self.given, device = given, given["input_ids"].device
        pages.check(given["cache"])
        backend_of(device)
        self.in_place = given["max_length_q"] == 1
        others = {name: x for name, x in given.items() if name not in pages.LAYOUT}
        if [*leaves(Tensor, [others[n] for n in others.keys() - {*_INPUTS, _KEPT, MASK}])]:
            raise Unsupported("it is given more than tokens and their positions")
        size, allocators = given["input_ids"].shape[1], given["cache"].cache_allocators
        key = records.signature(others), *map(type, allocators.values()), self.in_place, size > 1
        super().__init__(model, {name: given[name] for name in _INPUTS}, size, key, device)

    def _size_for(self, fewest: int) -> int:
        return super()._size_for(fewest) if self.size > 1 else 1

    def _stand_in(self, size: int) -> dict[str, Any]:
        given = pages.stand_in(self.given, size) | self._stretched(size)
        return given | ({_KEPT: given["logits_indices"].clone()} if _KEPT in given else {})

    def _observe(self, shelf: Shelf, size: int) -> Record | None:
        model, given = self._model, self._stand_in(size)
        observation = Observation(model, shelf, FreeSize(size, size > 1), self._device)
        recorder, doors = observation.recorder, observation.doors
        for name in given.keys() & {*_INPUTS, _KEPT}:
            recorder.input(name, given[name])
        paging = pages.Paging(recorder, given, self.in_place)
        cache, interface = given["cache"], ALL_ATTENTION_FUNCTIONS
        doors.open(vars(cache), "update", cache.update, paging.update)
        get_interface = interface.get_interface

        def call() -> list[Tensor]:
            doors.open(vars(interface), "get_interface", get_interface, paging.attention)
            try:
                logits = model(**paging.given).logits
            except records.FAILURES:
                if recorder.refusal:  # and then the doors were shut
                    return []
                raise
            if paging.pending:
                recorder.refuse("keeps keys and values that its attention does not use")
            return [logits]

        observation.run(call)
        return observation.conclude(self.key, _cut)

    def _try(self, record: Record, size: int) -> None:
        Engine().replay(record, self._stand_in(size), False)


@dataclasses.dataclass
class _Bound:
    replay: Replay
    nbytes: int
    tried_capture: bool  # or cannot be captured
    has_run = True  # by the time that it is met again


class Engine:
    """What one manager's thread keeps from step to step."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, _Bound] = {}  # oldest first
        self._table: pages.Table | None = None
        self._steps = self._misses = 0
        self._record: Record | None = None  # of the last step
        self._storages: list[weakref.ref[Any]] = []  # of its weights

    def forward(self, model: Any, given: dict[str, Any], goes_on: bool) -> Tensor:
        """The logits, until the next call. Unsupported leaves the cache as it was.

        Checking the model would be a third of a small one's step. So as in `generate`, that is
        skipped while the batch only `goes_on` with its requests and nobody has paused the loop.
        """
        batch, record = _Batch(model, given), self._record
        self._steps += 1
        self._misses *= self._steps % _PERIOD > 0
        held = [each() for each in self._storages]  # so that no weight is freed under the step
        is_due = not goes_on or _thread.was_paused or self._steps % _MOST_UNCHECKED == 0
        if is_due or None in held or not (record and batch.suits(record)):
            self._record, _thread.was_paused = None, False
            with LOCK:
                record = self._record = self._find(model, batch)
                held = held_by(record)
            self._storages = [*map(weakref.ref, held)]
        if record.refusal:
            raise Unsupported(record.refusal)
        return self.replay(record, given, given["max_length_q"] == 1)

    def _find(self, model: Any, batch: _Batch) -> Record:
        shelf = _shelves.setdefault(model, Shelf())
        record, fewest = batch.find(shelf)
        if record is None and fewest:
            self._misses += 1
            if self._misses > _MOST_MISSES:
                raise Unsupported("the model changes between one step and the next")
            records.check_model(model)
            try:
                shelf.put(batch.record(shelf, fewest))
            except OUT_OF_MEMORY as error:
                raise Unsupported(NO_MEMORY) from error
            record, _ = batch.find(shelf)
        if record is None:
            raise Unsupported("no record holds for its length")
        return record

    def replay(self, record: Record, given: dict[str, Any], recurs: bool) -> Tensor:
        """Its buffers are kept if its size `recurs`."""
        halves, size = record.schedule, given["input_ids"].shape[1]
        self._table = self._table or pages.Table(given["cache"])
        body = self._bound(halves.body, size, recurs, {name: given[name] for name in _INPUTS})
        if halves.head:
            count = len(given[_KEPT])
            rows, like = max(count, record.free.least), body.outputs[0]
            like = like[:, :1].expand(-1, rows, *like.shape[2:])
            head = self._bound(halves.head, rows, True, {_KEPT: like})
        for name in _INPUTS:
            body.binding.inputs[name].copy_(given[name])
        self._table.point_at(given)
        body.binding.objects[pages.BATCH] = given
        try:
            body.run()
        finally:
            body.binding.objects.clear()
        if not halves.head:
            return body.outputs[0]
        head.binding.inputs[_KEPT][:, :count] = body.outputs[0][:, given[_KEPT]]
        head.run()
        return head.outputs[0][:, :count]

    def _bound(
        self, schedule: Schedule, size: int, keeps: bool, like: dict[Hashable, Tensor]
    ) -> Replay:
        assert self._table is not None
        if (bound := self._replays.pop((schedule, size), None)) is None:
            if (nbytes := bytes_of(schedule, size)[-1]) > MOST_BYTES:
                raise Unsupported(TOO_LONG)
            try:
                with torch.inference_mode(False):
                    inputs = {name: x.new_zeros(x.shape) for name, x in like.items()}
                    device = next(iter(inputs.values())).device
                    replay = Replay(schedule, device, inputs | self._table.inputs, size)
                    names = {launch.name for launch in schedule.launches}
                    bound = _Bound(replay, nbytes, pages.attend_to_pages.__name__ in names)
            except OUT_OF_MEMORY as error:
                self._replays.clear()
                raise Unsupported(NO_MEMORY) from error
        else:
            capture_if_due(bound)
        if keeps:
            self._replays[schedule, size] = bound
            held = sum(each.nbytes for each in self._replays.values())
            # The last two are this step's.
            while len(self._replays) > (2 if held > _MOST_KEPT_BYTES else _MOST_KEPT):
                held -= self._replays.pop(next(iter(self._replays))).nbytes
        return bound.replay


_engines: weakref.WeakKeyDictionary[Any, Engine] = weakref.WeakKeyDictionary()


class Served:
    """Stands in for the model in one step of transformers' runner, unless it has a `refusal`."""

    def __init__(self, model: Any, runner: Any) -> None:
        self._model, self._engine = model, _engines.setdefault(runner, Engine())
        self.refusal: str | None = None
        device = torch.device(runner.cache.device)  # the batch was made on the present stream
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        buffers = runner.inputs_and_outputs
        if hasattr(buffers, "io_pairs"):
            buffers = buffers.io_pairs[buffers.current_pair].host_io
        requests = getattr(buffers, "requests_in_batch", ())
        self._goes_on = bool(requests) and all(each.state.generated_tokens for each in requests)
        runner.supports_logits_to_keep(model)  # which it remembers
        if runner.pad_inputs:  # our buffers would lie in its graphs' pool, which they overwrite
            self.refusal = "it captures CUDA graphs of its own, or compiles"
        if getattr(model, "_device_mesh", None) is not None:
            self.refusal = records.SHARDED

    def __call__(self, **given: Any) -> Any:
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        try:
            logits = self._engine.forward(self._model, given, self._goes_on)
            return types.SimpleNamespace(logits=logits)
        except Unsupported as reason:
            self.refusal = str(reason)
        return self._model(**managers.with_masks(given))
