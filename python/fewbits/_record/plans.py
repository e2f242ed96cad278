"""Schedules the stages of a forward and its backward, and finds what passes between them."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._record.graph import Buffer, Kind, Node, Unsupported, View, mapped
from fewbits._record.joint import OUT_OF_ORDER, Stage
from fewbits._record.lengths import FreeSize
from fewbits._record.relocatable import Sized, for_pytorch
from fewbits._record.rewriting import lists_of, rewrite
from fewbits._record.schedule import Schedule

_MOST_KEPT_RANK = 32
_MOST_SIZES = 64  # that stay bound
_MOST_ELEMENTS = (1 << 31) - 1  # of one tensor, for the interpreter
# A record refuses a view of some of the tokens, and the interpreter a sum over them.
_BY_TOKEN = ("interpret", "matmul_kernel", "narrow", "widen", "native_dropout")

_plans: weakref.WeakValueDictionary[Hashable, Plan] = weakref.WeakValueDictionary()


class Pass(NamedTuple):
    """One direction of a stage."""

    taken: list[Buffer | None]  # None for what nothing reads
    schedule: Schedule
    given: Sequence[View | None]
    carried: frozenset[Buffer]  # for later stages
    kept: frozenset[Buffer]  # only until they are saved or given
    ends: frozenset[Buffer]  # those of them that are given


def _buffers(views: Iterable[View | None]) -> list[Buffer]:
    return [*dict.fromkeys(view.buffer for view in views if view)]


def _reads(nodes: Sequence[Node]) -> list[View]:
    return [view for node in nodes for view in node.reads]


def _writes(nodes: Sequence[Node]) -> list[View]:
    return [view for node in nodes for view in node.writes]


class Plan:
    """It serves all layers that have recorded alike, and holds none of their memory."""

    def __init__(
        self,
        stages: list[Stage],
        weights: Sequence[View],
        prime: int,
        device: torch.device,
        is_recomputed: bool,
    ) -> None:
        free, held = FreeSize(prime, True), {view.buffer: view for view in weights}
        self._free, self.device, self.weights, self.has_run = free, device, [*held], False
        self.no_link = torch.empty(0, dtype=torch.float32, device=device)
        self._sized = functools.lru_cache(_MOST_SIZES)(
            lambda size, _: Sized(free, device, size, held)
        )
        rewrite(stages, free, is_recomputed)
        nodes = [node for each in lists_of(stages) for node in each]
        self.most_tokens = _most_tokens(free, {v.numel for v in _reads(nodes) + _writes(nodes)})
        wanted = [_buffers([*_reads(stage.backward), *stage.grad_inputs]) for stage in stages]
        self.watched = [i for i, buffer in enumerate(held) if any(buffer in w for w in wanted)]
        self.saved: list[list[Buffer]] = []
        made: set[Buffer] = set()
        for index, stage in enumerate(stages):
            own = _buffers([*stage.inputs, *_writes(stage.forward)])
            if any(buffer in earlier for earlier in wanted[:index] for buffer in {*own} - made):
                raise Unsupported(f"the layer {OUT_OF_ORDER}")
            made.update(own)
            self.saved.append([buffer for buffer in wanted[index] if buffer in made])
        self.forward = self._passes([(s.inputs, s.forward, s.outputs) for s in stages], self.saved)
        parts = [(s.grad_outputs, s.backward, s.grad_inputs) for s in stages[::-1]]
        self.backward = self._passes(parts, [[]] * len(stages), made)[::-1]
        launches = (each for part in self.forward for each in part.schedule.launches)
        self.takes_tokens_apart = all(each.name in _BY_TOKEN for each in launches)
        made_thin = (
            view
            for part in self.forward
            for each in part.schedule.launches
            for view in each.writes
            if each.name == "narrow" and view.shape[-1] <= _MOST_KEPT_RANK
        )
        # Too small to be worth computing again.
        self.thin = [b for b in _buffers(made_thin) if any(b in own for own in self.saved)]
        self.grad_outputs = [stage.grad_outputs for stage in stages]

    def constants_among(self, index: int, outputs: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(outputs, self.grad_outputs[index], strict=True)
        return [output for output, gradient in pairs if gradient is None]

    def _passes(
        self, parts: Sequence[Any], saved: Sequence[list[Buffer]], outside: Collection[Buffer] = ()
    ) -> list[Pass]:
        """Each part has what it takes, its nodes and what it gives."""
        passes, later = [], set[Buffer]()
        for (taken, nodes, given), own in zip(parts[::-1], saved[::-1], strict=True):
            kept = {b for b in (*own, *_buffers(given)) if b.kind is not Kind.WEIGHT}
            outputs = [b.whole for b in _buffers(_writes(nodes)) if b in kept or b in later]
            read = later.union(kept, _buffers(_reads(nodes)))
            schedule = Schedule.fused([*map(for_pytorch, nodes)], outputs, self._free, self.device)
            used = [view.buffer if view and view.buffer in read else None for view in taken]
            brief = frozenset(kept - later)
            ends = brief.intersection(_buffers(given))
            passes.append(Pass(used, schedule, given, frozenset(later), brief, ends))
            later = {b for b in read if b.kind is not Kind.WEIGHT and b not in outside}
        made: set[Buffer | None] = set()
        passes.reverse()
        for index, (each, (_, nodes, _)) in enumerate(zip(passes, parts, strict=True)):
            made.update(each.taken, _buffers(_writes(nodes)))
            passes[index] = each._replace(carried=each.carried & made)
        return passes

    def sized(self, size: int) -> Sized:
        return self._sized(size, threading.get_ident())


def _most_tokens(free: FreeSize, counts: set[int]) -> int:
    """With which none of these counts of elements grows too large."""
    size, counts = 0, {*filter(free.divides, counts)}
    for bit in reversed(range(31)):
        if all(free.scaled(count, size | 1 << bit) <= _MOST_ELEMENTS for count in counts):
            size |= 1 << bit
    return size


def weights_of(stages: Sequence[Stage]) -> list[Buffer]:
    views = [view for nodes in lists_of(stages) for view in _reads(nodes)]
    views += [view for stage in stages for view in stage.outputs]
    return [buffer for buffer in _buffers(views) if buffer.kind is Kind.WEIGHT]


def plan_for(
    stages: list[Stage],
    weights: Sequence[View],
    prime: int,
    device: torch.device,
    is_recomputed: bool,
) -> Plan:
    """`weights` has the view of the tensor that will stand for each of `weights_of`."""
    numbers: dict[Buffer, int] = {}

    def named(view: View) -> Any:
        if (buffer := view.buffer) in numbers:
            return numbers[buffer], *view[1:]
        numbers[buffer] = len(numbers)
        value = buffer.held.tolist() if buffer.kind is Kind.CONSTANT else None
        return buffer.kind, buffer.skew, buffer.whole[1:], value, *view[1:]

    ends = [(s.inputs, s.outputs, s.grad_outputs, s.grad_inputs) for s in stages]
    nodes = [
        [(n.function, n.arguments, n.named, n.results, n.changes) for n in each]
        for each in lists_of(stages)
    ]
    settings = prime, device, is_recomputed
    key = *settings, repr(mapped(named, View, (weights, nodes, ends)))
    return _plans.get(key) or _plans.setdefault(key, Plan(stages, weights, *settings))
