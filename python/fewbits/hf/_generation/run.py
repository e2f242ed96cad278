"""A step at work on one call's cache."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits.hf._generation import kv_cache, step
from fewbits.hf._generation.records import LOCK, Record, Shelf, without_collections
from fewbits.hf._generation.step import Situation, Step
from fewbits.hf._generation.verifier import Verifier

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)
NO_MEMORY = "memory ran out while it was set up"

_drawers: list[int] = []  # the thread of each call that may draw random numbers without LOCK
_loopers: dict[int, float] = {}  # until when each thread with a loop of its own may do so
_PAUSE = 5.0  # seconds between two calls, after which a loop is taken to have ended


def note_loop() -> None:
    """Its next draw is the user's own, just after this call."""
    with LOCK:
        now = time.monotonic()
        for thread in [thread for thread, end in _loopers.items() if end < now]:
            del _loopers[thread]
        _loopers[threading.get_ident()] = now + _PAUSE


def _may_capture() -> bool:
    loopers = (thread for thread, end in _loopers.items() if end > time.monotonic())
    return {*_drawers, *loopers} <= {threading.get_ident()}


@contextlib.contextmanager
def drawing_freely() -> Iterator[None]:
    """Meanwhile, no other thread captures a graph."""
    with LOCK:
        _drawers.append(threading.get_ident())
    try:
        yield
    finally:
        _drawers.remove(threading.get_ident())


def record_for(shelf: Shelf, now: Situation) -> Record | None:
    """The caller holds LOCK."""
    for record in shelf.current(now.key):
        if record.free.admits(now.size) and step.position_checks(record, now)[0]():
            return shelf.put(record)
    return None


def held_by(record: Record) -> list[Any]:
    """While these live, nothing that its step reads can be freed."""
    return [*map(Tensor.untyped_storage, record.snapshot.tensors())]


def capture_if_due(runner: Any) -> None:
    """Of a step of any kind, once it has run."""
    if runner.has_run and runner.replay.binding.device.type == "cuda" and not runner.tried_capture:
        with LOCK, without_collections():  # freeing pinned memory would spoil the capture
            if _may_capture():
                runner.tried_capture = True
                runner.replay.capture()


def copies_of(tensors: list[Tensor]) -> tuple[Tensor, ...] | None:
    return tuple(torch._foreach_mul(tensors, 1)) if tensors else None


class Mark(NamedTuple):
    """A place that a run can go back to."""

    length: int
    states: Sequence[Tensor]


class Run:
    """A step, for as long as it has the cache on loan."""

    def __init__(self, record: Record, now: Situation, expected: int) -> None:
        self.record, self.start, self._held = record, now, held_by(record)
        with torch.inference_mode(False):  # or a later call outside it could not write the buffers
            self.step: Step = record.take() or Step(record, now)
        if self.step.stream:
            torch.cuda.current_stream(now.device).wait_stream(self.step.stream)
        self.step.start(now)
        self._held += now.cross.lend(self.step.cross)
        self.loan = kv_cache.Loan(now.cache, now.size - 1, self.step.states, now.mask, expected)
        self._passes, self._positions = step.position_checks(record, now)
        self.shown: list[Any] = []
        # After `verify`: how many rows are confirmed, and by how many of them the step is behind.
        self.verifier: Verifier | None = None
        self._rows = self._lag = 0

    @property
    def is_spoilt(self) -> bool:
        """After an error: whether only some layers have had the last tokens."""
        return self.loan.is_halfway or (self.step.is_halfway and bool(self.step.states))

    def replay(self, ids: Tensor) -> Tensor | None:
        """None if the record does not hold for this step."""
        if not self.record.free.admits(self.loan.length + 1) or not self._passes():
            return None
        self._reserve(1)
        capture_if_due(self.step)
        return self.step.run(ids[:, -1:])

    def verify(self, tokens: Sequence[int], record: Record, rows: int) -> Tensor | None:
        """The logits after each token, of which each awaits `confirm`. `record` is for `rows`."""
        sizes = self.loan.length + 1, self.loan.length + rows
        admitted = (each.free.admits(size) for each in (self.record, record) for size in sizes)
        if not all(admitted) or not self._holds_ahead(record, rows):
            return None
        if rows not in self.step.verifiers:
            with torch.inference_mode(False):
                self.step.verifiers[rows] = Verifier(record, self.step, rows, self.start.device)
        self._reserve(rows)
        capture_if_due(verifier := self.step.verifiers[rows])
        logits: Tensor = verifier.run(tokens)
        self.verifier, self._rows = verifier, 0
        return logits

    def _holds_ahead(self, record: Record, rows: int) -> bool:
        """Whether what Python read of the positions holds for each row, and for all at once."""
        if (positions := self._positions) is None:
            return not record.checks.inputs
        every = positions + torch.arange(rows, device=positions.device)[:, None]
        passed = []
        for row in reversed(torch.split(every, 1, -2)):
            positions.copy_(row)
            passed.append(self._passes())
        return all(passed) and record.checks.hold(every.device, {step.POSITIONS: every})

    def _reserve(self, steps: int) -> None:
        self._catch_up()
        self.verifier = None
        if (caches := self.loan.reserve(steps)) is not None:
            self.step.point_at(caches)

    def confirm(self) -> None:
        """The last step counts, or the verifier's next row."""
        self._count(1)
        if self.verifier:
            self._rows, self._lag = self._rows + 1, self._lag + 1

    def _count(self, steps: int) -> None:
        self.loan.count(steps)
        if self._positions is not None:
            self._positions += steps

    def _catch_up(self) -> None:
        """Moves the step past the verifier's confirmed rows. The loan shows the step's states."""
        if self.verifier and self._lag:
            self.step.skip(self._lag, self.verifier.states_at(self._rows - 1))
            self._lag = 0

    def show(self) -> None:
        """Brings the call's cache up to date."""
        self._catch_up()
        self.loan.show()

    def give_back(self) -> None:
        self._catch_up()
        self.loan.give_back()

    def hidden_states(self) -> tuple[Tensor, ...] | None:
        """Copies of the last confirmed token's, if they were asked for."""
        found = (self.verifier or self.step).replay.outputs[1:]
        if self.verifier:
            found = [each[self._rows - 1, None] for each in found]
        return copies_of(found)

    def mark(self, steps: int) -> Mark:
        """It holds for so many more steps, if the cache is not shown meanwhile."""
        self._reserve(steps)
        return Mark(self.loan.length, copies_of([*self.step.states.values()]) or ())

    def rewind(self, mark: Mark) -> int:
        """Gives the number of steps that it has undone."""
        steps = self.loan.length - mark.length
        self._count(-steps)
        self.step.skip(-steps, mark.states)
        return steps

    def reorder(self, order: Tensor, recent: int) -> None:
        self.loan.join()
        self._reserve(1)
        self.loan.reorder(order, recent)
        self.step.reorder(order)
