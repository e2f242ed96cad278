"""A step on a cache of fixed size, at work on one call's cache. A session drives it as a Run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fewbits._record.graph import Unsupported
from fewbits._record.replay import Replay
from fewbits.hf._generation.fixed import Arguments, FixedRecord, Form
from fewbits.hf._generation.fixed_cache import Twin
from fewbits.hf._generation.run import capture_if_due, copies_of, held_by
from fewbits.hf._generation.step import Situation, changes_model


class FixedStep:
    """A record on buffers of its own, with a static cache among them."""

    def __init__(self, record: FixedRecord, now: Situation) -> None:
        self.twin = Twin(now.cache, now.size - 1, record.capacity, record.groups)
        self.states = self.twin.tensors()
        self.state_bytes = sum(x.nbytes for x in self.states.values())
        self.inputs: dict[Hashable, Tensor] = {
            at: torch.empty(each.shape, dtype=each.dtype, device=each.device)
            for at, each in enumerate(record.arguments)
            if type(each) is Form
        }
        self.replay = Replay(record.schedule, now.device, self.inputs | self.states)
        self.changes_model = changes_model(record)
        self.has_run = self.is_halfway = self.tried_capture = False


class FixedRun:
    """`arguments` gives the model's for the next step, but for its tokens."""

    def __init__(
        self, model: Any, record: FixedRecord, now: Situation, arguments: Callable[[], Any]
    ) -> None:
        self.record, self.start, self._held = record, now, held_by(record)
        self._model, self._arguments = model, arguments
        with torch.inference_mode(False):
            self.step: FixedStep = record.take() or FixedStep(record, now)
        self._length = self._shown = now.size - 1
        self.step.twin.load(now.cache, self._length)
        self.shown: list[Any] = []

    @property
    def is_spoilt(self) -> bool:
        return self.step.is_halfway

    def replay(self, ids: Tensor) -> Tensor | None:
        """None if its cache is full."""
        step, given = self.step, self._arguments() | {"input_ids": ids}
        if self._length >= step.twin.end:
            return None
        step.twin.stand_at(self._length)
        arguments = Arguments(self._model, given, self.start.cache_name, step.twin)
        if arguments.signature != self.record.arguments:
            self.record.refusal = "its arguments grow with the context"
            raise Unsupported(self.record.refusal)
        for at, tensor in arguments.tensors.items():
            step.inputs[at].copy_(tensor)
        capture_if_due(step)
        step.is_halfway = True
        step.replay.run()
        step.has_run, step.is_halfway = True, False
        return step.replay.outputs[0]

    def confirm(self) -> None:
        self._length += 1

    def hidden_states(self) -> tuple[Tensor, ...] | None:
        return copies_of(self.step.replay.outputs[1:])

    def reorder(self, order: Tensor, recent: int) -> None:
        self._shown = -1
        for name, state in self.step.states.items():
            if state.ndim:  # the others count tokens
                part = state[self.step.twin.span(name, self._length)]
                part.copy_(part.index_select(0, order))

    def show(self) -> None:
        """Brings the call's cache up to date. Every step must be confirmed."""
        if self._shown != self._length:
            self.step.twin.store(self.start.cache, self._length)
        self._shown = self._length

    give_back = show
