"""A step at work on one call's cache."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewbits.hf._generation import kv_cache, step
from fewbits.hf._generation.records import LOCK, Record, Shelf
from fewbits.hf._generation.step import Situation, Step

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


class Run:
    """A step, for as long as it has the cache on loan."""

    def __init__(self, record: Record, now: Situation, expected: int) -> None:
        self.record = record
        # While these live, nothing that the step reads can be freed.
        self._held = [tensor.untyped_storage() for tensor in record.snapshot.tensors()]
        with torch.inference_mode(False):  # or a later call outside it could not write the buffers
            self.step: Step = record.take() or Step(record, now)
        if self.step.stream:
            torch.cuda.current_stream(now.device).wait_stream(self.step.stream)
        self.step.start(now)
        self._held += now.cross.lend(self.step.cross)
        self.loan = kv_cache.Loan(now.cache, now.size - 1, self.step.states, now.mask, expected)
        self.passes, self.positions = step.position_checks(record, now)
        self.shown: list[Any] = []

    def replay(self, tokens: Tensor) -> Tensor | None:
        """None if the record does not hold for this step."""
        if not self.record.free.admits(self.loan.length + 1) or not self.passes():
            return None
        if (caches := self.loan.reserve()) is not None:
            self.step.point_at(caches)
        if self.step.has_run and tokens.is_cuda and not self.step.tried_capture:
            with LOCK:
                if _may_capture():
                    self.step.tried_capture = True
                    self.step.replay.capture()
        return self.step.run(tokens)

    def confirm(self) -> None:
        self.loan.confirm()
        if self.positions is not None:
            self.positions += 1
