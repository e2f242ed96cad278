"""Replays a schedule that crosses devices or processes, as pieces that each stay on one device.

Each piece can be a CUDA graph. Copies between devices, and collectives, run between them: NCCL
wants a collective captured on every rank or on none, and a rank may fall back by itself.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fewbits._errors import BackendError
from fewbits._record import collectives
from fewbits._record.graph import Buffer, Kind, Unsupported, transfer
from fewbits._record.launches import Launch
from fewbits._record.replay import Binding, Replay
from fewbits._record.schedule import Schedule

Inputs = Mapping[Hashable, Tensor]


def replay_of(schedule: Schedule, device: torch.device, inputs: Inputs, size: int = 0) -> Replay:
    is_whole = all(
        launch.name not in (collectives.NAME, transfer.__name__) for launch in schedule.launches
    )
    return (Replay if is_whole else Pieces)(schedule, device, inputs, size)


class Pieces(Replay):
    """Every device has a place for every temporary. The outputs end on `device`."""

    def __init__(
        self, schedule: Schedule, device: torch.device, inputs: Inputs, size: int = 0
    ) -> None:
        super().__init__(schedule, device, inputs, size)
        self._schedule, self._bindings = schedule, {device: self.binding}
        self._holders: dict[Buffer, list[torch.device]] = {}  # of each temporary's latest value
        self._mirrors: dict[tuple[int, torch.device], Tensor] = {}  # of the inputs' storages
        self._steps: list[Callable[[], object]] = []
        self._pieces: list[Replay] = []  # that can be captured
        self._unbound_pieces: list[Replay] = []
        self._communicates = False
        for place, is_collective, launches in self._runs():
            for launch in launches:
                self._prepare(launch, place)
            part = copy.copy(schedule)
            part.launches, part.outputs = launches, []
            piece = Replay(part, place, {}, binding=self._binding_on(place))
            self._unbound_pieces.append(piece)
            self._steps.append(piece.run)
            self._pieces += [piece] * (place.type == "cuda" and not is_collective)
            self._communicates |= is_collective
        for view in schedule.outputs:
            self._bring(view.buffer, device)

    def run(self) -> None:
        while self._unbound_pieces:  # whatever is refused must be so before the first collective
            self._unbound_pieces.pop(0).bind_all()
        try:
            for step in self._steps:
                step()
        except (BackendError, MemoryError, torch.OutOfMemoryError) as error:
            if not self._communicates:
                raise
            raise RuntimeError(f"{error}, in a step that other ranks have begun") from error
        if self.last:
            self.last()

    def capture(self) -> None:
        for piece in self._pieces:
            piece.capture()
            self.graph = self.graph or piece.graph

    def _runs(self) -> Iterator[tuple[torch.device, bool, list[Launch]]]:
        """A launch runs where what it writes was recorded, or else where its operands are."""
        found: dict[Buffer, torch.device] = {}
        launches: list[Launch] = []
        key = self.binding.device, False
        for launch in self._schedule.launches:
            buffers = (v.buffer for v in launch.writes + launch.reads)
            known = (b.device or found.get(b) for b in buffers if b.kind is not Kind.CONSTANT)
            own = next(filter(None, known), key[0]), launch.name == collectives.NAME
            found.update((view.buffer, own[0]) for view in launch.writes)
            if own != key and launches:
                yield *key, launches
                launches = []
            key = own
            launches.append(launch)
        yield *key, launches

    def _binding_on(self, device: torch.device) -> Binding:
        if device not in self._bindings:
            own = {name: x for name, x in self.binding.inputs.items() if x.device == device}
            self._bindings[device] = Binding(self._schedule, device, own, self.binding.size)
            self._bindings[device].objects = self.binding.objects
        return self._bindings[device]

    def _prepare(self, launch: Launch, device: torch.device) -> None:
        for view in launch.reads:
            self._bring(view.buffer, device)
        if cache := getattr(getattr(launch, "node", None), "named", {}).get("cache"):
            self._mirror(cache, device)
        for buffer in (view.buffer for view in launch.writes):
            if buffer.kind is Kind.TEMPORARY:
                self._bring(buffer, device)  # of which it may write only a part
                self._holders[buffer] = [device]
            elif buffer.device not in (None, device):
                raise Unsupported(f"on {device}, the model changes a tensor on {buffer.device}")

    def _bring(self, buffer: Buffer, device: torch.device) -> None:
        holders = self._holders.get(buffer)
        if holders and device not in holders:
            to, source = (self._binding_on(at).tensor(buffer.whole) for at in (device, holders[0]))
            self._steps.append(functools.partial(to.copy_, source))
            holders.append(device)
        elif buffer.kind is Kind.INPUT:
            self._mirror(buffer.held, device)
        elif buffer.device not in (None, device) and (
            buffer.kind is Kind.WEIGHT or (buffer.kind is Kind.CONSTANT and not buffer.held.is_cpu)
        ):
            raise Unsupported(f"on {device}, the model reads a weight on {buffer.device}")

    def _mirror(self, name: Hashable, device: torch.device) -> None:
        """A step's counters share a storage, so one copy brings them all."""
        tensor, inputs = self.binding.inputs[name], self._binding_on(device).inputs
        if tensor.device == device:
            return
        if tensor.device != self.binding.device:
            raise Unsupported(f"on {device}, the model reads a state on {tensor.device}")
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), device)) not in self._mirrors:
            source = _over(storage, torch.uint8, 0, (storage.nbytes(),), (1,))
            self._mirrors[key] = torch.empty_like(source, device=device)
            self._steps.append(functools.partial(self._mirrors[key].copy_, source))
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        inputs[name] = _over(self._mirrors[key].untyped_storage(), tensor.dtype, *place)  # type: ignore[index]


def _over(storage: torch.UntypedStorage, dtype: torch.dtype, *place: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
