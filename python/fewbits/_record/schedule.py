"""Turns a record into launches, in order, and gives its temporaries places that they share."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from fewbits._record import calls, patterns, routing, sources
from fewbits._record.fuse import Fuser
from fewbits._record.graph import Buffer, Kind, Node, View, buffer_of, mapped, needed
from fewbits._record.launches import Launch, Torch
from fewbits._record.lengths import FreeSize
from fewbits._record.lowering import lower
from fewbits._record.pointwise import Pointwise
from fewbits._record.repeats import without_repeats
from fewbits._record.rope import with_fusable_rope

_LOOK_BACK = 12  # launches, for a sibling


class Schedule:
    """It holds no memory but constants, and serves every size that `free` admits."""

    def __init__(self, launches: list[Launch], outputs: Sequence[View], free: FreeSize) -> None:
        self.launches, self.outputs, self.free = launches, outputs, free
        self.places: dict[Buffer, int] = {}
        self.place_bytes: list[int] = []
        self._share_memory()

    @classmethod
    def plain(cls, nodes: Sequence[Node], outputs: Sequence[View], free: FreeSize) -> Schedule:
        return cls([*map(Torch, nodes)], outputs, free)

    @classmethod
    def fused(
        cls, nodes: list[Node], outputs: Sequence[View], free: FreeSize, device: torch.device
    ) -> Schedule:
        nodes = _live(without_repeats(_without_copies(nodes, outputs), outputs), outputs)
        nodes = _live(routing.fold_routers(nodes), outputs)
        nodes = _live(with_fusable_rope(nodes), outputs)
        steps = _live(_match(nodes, free, device), outputs)
        steps = _live(_fold_addends(steps), outputs)
        launches: list[Launch] = []
        fuser = Fuser(launches)
        for step in steps:
            if type(step) is not Pointwise:
                for view in step.reads:
                    fuser.need(view.buffer)
                launches.append(calls.launch_of(step))
            elif step.out.buffer.producer is not step:
                fuser.emit(step)
        for view in outputs:
            fuser.need(view.buffer)
        for step in steps:  # the graph is no longer needed
            for view in step.writes + step.reads:
                view.buffer.producer, view.buffer.readers = None, []
        launches = _join(needed(launches, outputs))
        return cls(sources.fold_sources(launches, outputs, not free.is_prime), outputs, free)

    def _share_memory(self) -> None:
        """Layers are alike, so a place that is free is soon wanted again at just its size."""
        uses = [[v.buffer for v in launch.reads + launch.writes] for launch in self.launches]
        uses.append([view.buffer for view in self.outputs])
        last = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        spare: dict[Any, list[Any]] = collections.defaultdict(list)
        for index, buffers in enumerate(uses):
            own = [buffer for buffer in dict.fromkeys(buffers) if buffer.kind is Kind.TEMPORARY]
            for buffer in own:
                nbytes = buffer.whole.numel * buffer.whole.dtype.itemsize
                if buffer not in self.places and spare[nbytes]:
                    self.places[buffer] = spare[nbytes].pop()
                elif buffer not in self.places:
                    self.places[buffer] = len(self.place_bytes)
                    self.place_bytes.append(nbytes)
            for place in (self.places[buffer] for buffer in own if last[buffer] == index):
                spare[self.place_bytes[place]].append(place)


def _live(steps: Sequence[Any], outputs: Sequence[View]) -> list[Any]:
    """Drops what nothing needs, and tells each buffer its readers."""
    kept = needed(steps, outputs)
    for step in steps:
        for view in step.writes + step.reads:
            view.buffer.readers = []
    for step in [*kept, Node(None, outputs, {}, [])]:
        for buffer in {*map(buffer_of, step.reads)}:
            buffer.readers.append(step)
    return kept


def _without_copies(nodes: list[Node], outputs: Sequence[View]) -> list[Node]:
    """Reads a clone's original in its place, and computes a new state where the old one lies."""
    changed = collections.Counter(view.buffer for node in nodes for view in node.changes)
    touches = collections.defaultdict(list)
    for node in nodes:
        for buffer in {*map(buffer_of, node.reads + node.writes)}:
            touches[buffer].append(node)
    renamed: dict[Buffer, Buffer] = {}
    dropped = set()
    for node in nodes:
        if node.name not in ("clone", "copy_") or len(node.reads) != 1 + len(node.changes):
            continue
        before, after = node.reads[-1], node.writes[0]
        if before.buffer is after.buffer or not (before.covers and after.covers):
            if before.same(after):
                dropped.add(node)
            continue
        if before[1:3] != after[1:3] or not before.same_layout(after.strides):
            continue
        if node.name == "clone":
            is_fixed = not changed[before.buffer] and not changed[after.buffer]
            if is_fixed and all(view.buffer is not after.buffer for view in outputs):
                renamed[after.buffer] = renamed.get(before.buffer, before.buffer)
                dropped.add(node)
        elif before.buffer.kind is Kind.TEMPORARY and before.buffer not in renamed:
            first = touches[before.buffer][0]
            is_clone = first.name == "clone" and first.reads[0].same(after.buffer.whole)
            is_clone = is_clone and first.results[0].same_layout(after.buffer.whole.strides)
            if touches[after.buffer] == [first, node] and (is_clone or first.function == "recur"):
                renamed[before.buffer] = after.buffer
                dropped.update([node, first] if is_clone else [node])

    def rename(view: View) -> View:
        return view._replace(buffer=renamed.get(view.buffer, view.buffer))

    def renewed(node: Node) -> Node:
        if renamed.keys().isdisjoint(map(buffer_of, node.reads + node.writes)):
            return node
        parts = node.arguments, node.named, node.results, node.changes
        return Node(node.function, *mapped(rename, View, parts))

    return [renewed(node) for node in nodes if node not in dropped]


def _match(nodes: list[Node], free: FreeSize, device: torch.device) -> list[Any]:
    """A pointwise result gets a producer if nothing that it is made of changes afterwards."""
    changes = collections.Counter(view.buffer for node in nodes for view in node.changes)
    changed = set(changes)
    steps: list[Any] = []

    def emit(node: Node) -> None:
        for step in lower(node, free):
            if type(step) is Pointwise:
                patterns.fold_norm(step)
                patterns.fold_cat(step)
                patterns.fold_turn(step, free)
                is_fixed = not any(map(changes.get, map(buffer_of, step.reads)))
                if (
                    is_fixed
                    and step.out.buffer.kind is Kind.TEMPORARY
                    and step.out.buffer not in changed
                ):
                    step.out.buffer.producer = step
            steps.append(step if type(step) is Pointwise else preparer.prepare(step))
        changes.subtract(map(buffer_of, node.changes))

    preparer = calls.Preparer(free, device, emit)
    for node in nodes:
        emit(node)
    return steps


def _fold_addends(steps: list[Any]) -> list[Any]:
    changed = {view.buffer for step in steps if type(step) is Node for view in step.changes}
    changed.update(
        s.out.buffer for s in steps if type(s) is Pointwise and not s.out.buffer.producer
    )
    products = {
        step.results[0].buffer: step
        for step in steps
        if type(step) is Node and step.function == "dense"
        if changed.isdisjoint(view.buffer for view in step.reads + step.writes)
    }
    for index, step in enumerate(steps if products else ()):
        is_live = type(step) is Pointwise and step.out.buffer.producer is step
        if is_live and (product := patterns.fold_addend(step, products)):
            steps[index], step.out.buffer.producer = product, None
    return steps


def _join(launches: list[Launch]) -> list[Launch]:
    """Moves each launch back to one that can take it in, past any that it does not depend on."""
    joined: list[tuple[Launch, set[Buffer], set[Buffer]]] = []
    for launch in launches:
        reads, writes = ({view.buffer for view in views} for views in (launch.reads, launch.writes))
        if not _hoist(launch, reads, writes, joined[: -_LOOK_BACK - 1 : -1]):
            joined.append((launch, reads, writes))
    return [launch for launch, _, _ in joined]


def _on_one_device(*groups: set[Buffer]) -> bool:
    devices = {each.device for group in groups for each in group if each.kind is not Kind.CONSTANT}
    return len(devices - {None}) < 2


def _hoist(launch: Launch, reads: set[Buffer], writes: set[Buffer], before: list[Any]) -> bool:
    for earlier, its_reads, its_writes in before:
        if not (its_writes.isdisjoint(reads | writes) and its_reads.isdisjoint(writes)):
            break
        if _on_one_device(reads, writes, its_reads, its_writes) and earlier.absorb(launch):
            its_reads.update(reads)
            its_writes.update(writes)
            return True
    return False
